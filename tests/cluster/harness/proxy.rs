//! A TCP proxy that drops responses.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
};

pub struct LossyProxy {
    pub url: String,
    dropped_count: Arc<AtomicUsize>,
    task: JoinHandle<()>,
}

impl LossyProxy {
    /// `should_drop` receives each chunk from the server, and returns whether to close the connection instead of
    /// forwarding it.
    pub async fn start_proxy(target: &str, should_drop: impl FnMut(&str) -> bool + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let target = target.trim_start_matches("http://").to_owned();
        let (should_drop, dropped_count) = (Arc::new(Mutex::new(should_drop)), Arc::new(AtomicUsize::new(0)));
        let counter = dropped_count.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let (target, should_drop, counter) = (target.clone(), should_drop.clone(), counter.clone());
                connections.spawn(async move {
                    let mut server = TcpStream::connect(target).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
                        (client.split(), server.split());
                    let replies = async {
                        let mut buffer = vec![0; 1 << 16];
                        while let length @ 1.. = from_server.read(&mut buffer).await? {
                            if should_drop.lock().unwrap()(&String::from_utf8_lossy(&buffer[..length])) {
                                counter.fetch_add(1, Ordering::SeqCst);
                                break;
                            }
                            to_client.write_all(&buffer[..length]).await?;
                        }
                        std::io::Result::Ok(())
                    };
                    tokio::select! {
                        result = replies => result,
                        result = tokio::io::copy(&mut from_client, &mut to_server) => result.map(drop),
                    }
                });
            }
        });
        Self { url, dropped_count, task }
    }

    pub fn get_dropped_count(&self) -> usize {
        self.dropped_count.load(Ordering::SeqCst)
    }

    /// An unmanaged client of the cluster, through this proxy.
    pub fn create_client(&self, cluster: &super::Cluster) -> super::Client {
        super::Client::new(heddle_am_client::Settings {
            url: self.url.parse().unwrap(),
            unmanaged_am: true,
            ..cluster.load_settings()
        })
    }
}

impl Drop for LossyProxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}
