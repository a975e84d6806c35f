//! A whole framework: it runs four workers, retries those that fail, and reports each loss.
//!
//! The same program works in all three modes. Run it as it is, with `HEDDLE_UNMANAGED_AM=true`,
//! or as the `am` of a submitted spec.

use heddle_am_client::{AppSpec, Bytes, Cpus, Driver, Event, ExecutorGroup, Resources, Restart, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let workers = ExecutorGroup {
        resources: Resources::new(Cpus(250), Bytes::mib(64)),
        restart: Restart::OnFailure,
        ..ExecutorGroup::new(4, ["sh", "-c", "echo working on part $HEDDLE_INDEX"])
    };
    let driver = Driver::start(AppSpec::new([workers])).await?;
    while let Some(event) = driver.next_event().await? {
        if let Event::Ended(executor, reason) = event {
            println!("{} ended as {reason}", executor.slot);
        }
    }
    driver.stop().await
}
