//! Drainers that die, and drainers that outlive their claims.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_projection::Placement::InRow;
use foldstream_projection::{Answer, Destination, Effect, Engine, ErrorKind, Pending, RetryPolicy};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::till::{ringing, row_id};
use crate::world::{HOUR, World, ample, deliver, event, undrained};

/// An engine that parks an effect at its third failure.
fn engine<F: Future<Output = Answer> + Send + 'static>(
    world: &World,
    handler: impl Fn(Effect) -> F + Send + Sync + 'static,
) -> Engine {
    let mut settings = undrained();
    settings.effects = RetryPolicy::new(3, Duration::from_secs(2), Duration::from_secs(10));
    let application = world
        .application()
        .with_settings(settings)
        .projector(world.bug.loud(InRow));
    world.build(application.destination("out", Destination::handler(8, handler)))
}

async fn pending(engine: &Engine) -> Pending {
    engine.pending(&row_id("r")).await.unwrap().unwrap()
}

/// A row with five effects, of which the one at `deadly` never returns.
async fn with_killer(world: &World, deadly: i64) -> Engine {
    let engine = engine(world, move |effect| async move {
        if effect.position == deadly {
            std::future::pending().await
        }
        Answer::Done
    });
    deliver(&engine, &[event("t", 1, &ringing("r", 1, 5))]).await;
    engine
}

/// Sweeps, and is killed if that hangs. True if it survived.
async fn sweep(engine: &Engine) -> bool {
    timeout(Duration::from_secs(1), engine.sweep(ample()))
        .await
        .is_ok()
}

#[tokio::test(start_paused = true)]
async fn an_effect_that_kills_its_drainers_is_parked_and_not_the_ones_before_it() {
    for deadly in [1, 4] {
        let world = World::memory();
        let engine = with_killer(&world, deadly).await;
        let mut kills = 0;
        while !sweep(&engine).await {
            world.wait(HOUR);
            kills += 1;
            assert!(kills <= 4, "it is tried for ever");
        }
        let parked = pending(&engine).await;
        assert_eq!(
            (parked.position(), parked.attempts, parked.is_parked()),
            (deadly, 3, true)
        );
        assert!(
            parked
                .reason
                .as_ref()
                .unwrap()
                .contains("did not finish within the lease")
        );
        engine.skip_effect(&parked).await.unwrap();
        assert_eq!(
            engine.sweep(ample()).await.counts.effects_sent,
            5 - deadly as u64
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_operator_can_retry_or_skip_once_a_claim_has_expired() {
    for skips in [false, true] {
        let world = World::memory();
        let engine = with_killer(&world, 1).await;
        assert!(!sweep(&engine).await);
        let mend = async |pending: Pending| match skips {
            true => engine.skip_effect(&pending).await,
            false => engine.retry_effect(&pending).await,
        };
        assert_eq!(
            mend(pending(&engine).await).await.unwrap_err().kind(),
            ErrorKind::Contended
        );
        world.wait(HOUR);
        mend(pending(&engine).await).await.unwrap();
        assert_eq!(pending(&engine).await.position(), 1 + i64::from(skips));
        assert_eq!(sweep(&engine).await, skips);
    }
}

/// An engine whose first call waits for the answer that is sent to it.
fn waiting(world: &World) -> (Engine, oneshot::Sender<Answer>) {
    let (sender, receiver) = oneshot::channel();
    let first = Arc::new(Mutex::new(Some(receiver)));
    let engine = engine(world, move |_| {
        let first = first.lock().unwrap().take();
        async move {
            match first {
                Some(answer) => answer.await.unwrap(),
                None => Answer::Retry("busy".into()),
            }
        }
    });
    (engine, sender)
}

#[tokio::test(start_paused = true)]
async fn a_stale_drainer_that_delivers_an_effect_leaves_the_next_one_due() {
    for fresh_ends_first in [true, false] {
        let world = World::memory();
        let ((stale, to_stale), (fresh, to_fresh)) = (waiting(&world), waiting(&world));
        deliver(&stale, &[event("t", 1, &ringing("r", 1, 2))]).await;
        let row = row_id("r");
        let (mut slow, mut quick) = (
            Box::pin(stale.drain(&row, ample())),
            Box::pin(fresh.drain(&row, ample())),
        );
        timeout(Duration::from_secs(1), &mut slow)
            .await
            .unwrap_err();
        world.wait(HOUR);
        timeout(Duration::from_secs(1), &mut quick)
            .await
            .unwrap_err();
        to_stale.send(Answer::Done).unwrap();
        to_fresh.send(Answer::Never("a duplicate".into())).unwrap();
        for drain in if fresh_ends_first {
            [quick, slow]
        } else {
            [slow, quick]
        } {
            assert!(drain.await.errors.is_empty());
        }
        let left = pending(&fresh).await;
        assert_eq!(
            (left.position(), left.due(), left.attempts, left.reason),
            (2, Some(world.now()), 0, None)
        );
    }
}
