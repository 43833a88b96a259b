//! Pooled connections that die while the function is frozen.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use foldstream_lambda::{Config, Projector, Wiring, sdk_loader};
use foldstream_projection::Feed;
use foldstream_shop::application;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Barrier;

use crate::{payloads::*, world::*};

const BURST: usize = 64;

/// Stands before the services, and forgets its first connections without telling the client.
async fn forgetful_relay(target: String, forgotten: Arc<AtomicUsize>, is_silent: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, burst) = (
        format!("http://{}", listener.local_addr().unwrap()),
        Arc::new(Barrier::new(BURST)),
    );
    let relay = async move |mut client: TcpStream, number: usize| {
        if number < BURST {
            burst.wait().await;
        }
        let mut server = TcpStream::connect(target.trim_start_matches("http://")).await?;
        let (mut up, mut down) = ([0; 4096], [0; 4096]);
        loop {
            tokio::select! {
                read = client.read(&mut up) => match read? {
                    0 => return std::io::Result::Ok(()),
                    _ if number < forgotten.load(SeqCst) && is_silent => {}
                    _ if number < forgotten.load(SeqCst) => return Ok(()),
                    length => server.write_all(&up[..length]).await?,
                },
                read = server.read(&mut down) => match read? {
                    0 => return Ok(()),
                    length => client.write_all(&down[..length]).await?,
                },
            }
        }
    };
    tokio::spawn(async move {
        for number in 0.. {
            let (client, relay) = (listener.accept().await.unwrap().0, relay.clone());
            tokio::spawn(async move { relay(client, number).await });
        }
    });
    url
}

#[tokio::test]
async fn an_event_after_the_freeze_takes_one_delivery() {
    for is_silent in [false, true] {
        let (world, forgotten) = (World::new().await, Arc::new(AtomicUsize::new(0)));
        let url = forgetful_relay(
            world.services.endpoint().into(),
            forgotten.clone(),
            is_silent,
        )
        .await;
        let local = world.services.sdk_config();
        let sdk = sdk_loader()
            .region(local.region().cloned())
            .credentials_provider(local.credentials_provider().unwrap());
        let wiring = Wiring::new(
            Config::from_pairs(world.variables.clone()),
            sdk.endpoint_url(url).load().await,
        );
        let projector = Projector::new(application(), Feed::Projector, &wiring)
            .await
            .unwrap();
        let (log, stream) = (wiring.log().await.unwrap(), "o".into());
        futures::future::try_join_all((0..BURST).map(|_| log.head(&stream)))
            .await
            .unwrap();
        forgotten.store(BURST, SeqCst);

        let events = [placed("o"), item("o", 2, "tea")];
        world.store(&events).await;
        assert_eq!(
            failures(projector.handle(&stream_batch(&events), deadline()).await),
            NONE
        );
        assert_eq!(world.items_with("skus").await.len(), 1);
    }
}
