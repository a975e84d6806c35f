//! An unmanaged AM on the low-level client: it requests three containers and launches each itself.

use heddle_am_client::{AppSpec, Ask, Bytes, Client, Cpus, Launch, Outcome, Resources, Result};

const CONTAINER_COUNT: u64 = 3;

#[tokio::main]
async fn main() -> Result<()> {
    let mut am = Client::from_settings()?.submit_unmanaged(AppSpec::default()).await?;
    am.ask(Ask::new(1, CONTAINER_COUNT, Resources::new(Cpus(250), Bytes::mib(64))));
    let mut ended_count = 0;
    while ended_count < CONTAINER_COUNT {
        let response = am.allocate().await?;
        if let Some(rejected_ask) = response.refused.first() {
            return am.finish(Outcome::failed(&rejected_ask.message)).await.map(drop);
        }
        for grant in &response.granted {
            am.launch(grant, Launch::new(["echo", "hello"])).await?;
        }
        for container in &response.ended {
            println!("{} ended as {}", container.id, container.loss_reason);
            ended_count += 1;
        }
    }
    am.finish(Outcome::succeeded()).await.map(drop)
}
