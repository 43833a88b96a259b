//! A relay on loopback between the log and the test server, which can cut a connection.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_postgres::Config;
use tokio_postgres::config::Host;

use crate::store::database_url;

/// Where the next connection to send this text is cut.
#[derive(Clone, Copy)]
pub enum Cut {
    /// The server never sees the message.
    Before(&'static str),
    /// The server acts on it, and the client never hears.
    After(&'static str),
}

pub struct Relay {
    pub url: String,
    cut: Arc<Mutex<Option<Cut>>>,
}

impl Relay {
    pub async fn start() -> Self {
        let url = database_url();
        let config: Config = url.parse().unwrap();
        let (Host::Tcp(host), port) = (config.get_hosts()[0].clone(), config.get_ports()[0]) else {
            panic!("the test server must be reached by TCP")
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let url = super::url_with("sslmode=disable").replace(&format!("{host}:{port}"), &address);
        let relay = Self {
            url,
            cut: Arc::default(),
        };
        let cut = Arc::clone(&relay.cut);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect((host.as_str(), port)).await.unwrap();
                tokio::spawn(pass(client, server, Arc::clone(&cut)));
            }
        });
        relay
    }

    pub fn cut(&self, cut: Cut) {
        *self.cut.lock().unwrap() = Some(cut);
    }

    pub fn has_cut(&self) -> bool {
        self.cut.lock().unwrap().is_none()
    }
}

async fn pass(
    mut client: TcpStream,
    mut server: TcpStream,
    cut: Arc<Mutex<Option<Cut>>>,
) -> std::io::Result<()> {
    let (mut request, mut reply) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        tokio::select! {
            read = server.read(&mut reply) => match read? {
                0 => return Ok(()),
                bytes => client.write_all(&reply[..bytes]).await?,
            },
            read = client.read(&mut request) => {
                let message = &request[..read?];
                let text = String::from_utf8_lossy(message);
                let is_due = |(Cut::Before(sought) | Cut::After(sought)): &mut Cut| text.contains(*sought);
                let cut = cut.lock().unwrap().take_if(is_due);
                if !matches!(cut, Some(Cut::Before(_))) {
                    server.write_all(message).await?;
                }
                if message.is_empty() || cut.is_some() {
                    return Ok(());
                }
            }
        }
    }
}
