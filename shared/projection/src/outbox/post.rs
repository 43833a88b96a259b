//! Letting the effects of different rows share a call.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_messaging::{Message, Outcome, Sink, deliver};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::mutex::lock;

/// As many as SQS, SNS and EventBridge take in one call.
const MAX_SHARING: usize = 10;
/// How long an effect waits for others that are known to be on their way: about a transaction.
const LINGER: Duration = Duration::from_millis(20);

/// Clones share their calls.
#[derive(Clone, Default)]
pub(crate) struct Post {
    /// How many [`Ticket`]s there are.
    expected: watch::Sender<usize>,
    /// By destination, the last call that was begun.
    calls: Arc<Mutex<BTreeMap<String, Call>>>,
}

/// Says that an effect may be about to be sent.
pub(crate) struct Ticket(watch::Sender<usize>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.send_modify(|expected| *expected -= 1);
    }
}

struct Call {
    /// `None` once the call is made.
    load: Arc<Mutex<Option<Load>>>,
    /// Whoever waits for it drives it, so it goes on if some of them give up.
    outcomes: WeakShared<BoxFuture<'static, Arc<[Outcome]>>>,
}

struct Load {
    messages: Vec<Message>,
    /// The earliest, so that all hear of what was accepted before their time is up.
    deadline: Instant,
}

type Outcomes = Shared<BoxFuture<'static, Arc<[Outcome]>>>;

impl Post {
    pub(crate) fn expect(&self) -> Ticket {
        self.expected.send_modify(|expected| *expected += 1);
        Ticket(self.expected.clone())
    }

    pub(super) async fn send(
        &self,
        destination: &str,
        sink: &Arc<dyn Sink>,
        message: Message,
        deadline: Instant,
    ) -> Option<Outcome> {
        let (place, outcomes) = self.join(destination, sink, message, deadline);
        outcomes.await.get(place).cloned()
    }

    fn join(
        &self,
        destination: &str,
        sink: &Arc<dyn Sink>,
        message: Message,
        deadline: Instant,
    ) -> (usize, Outcomes) {
        let mut calls = lock(&self.calls);
        if let Some(call) = calls.get(destination)
            && let Some(outcomes) = call.outcomes.upgrade()
            && let Some(load) = lock(&call.load)
                .as_mut()
                .filter(|it| it.messages.len() < MAX_SHARING)
        {
            load.messages.push(message);
            load.deadline = load.deadline.min(deadline);
            // The call may be full now, and its wait is on this channel.
            let place = load.messages.len() - 1;
            self.expected.send_modify(|_| ());
            return (place, outcomes);
        }
        let messages = vec![message];
        let load = Arc::new(Mutex::new(Some(Load { messages, deadline })));
        let outcomes = call(
            Arc::clone(sink),
            Arc::clone(&load),
            self.expected.subscribe(),
        )
        .boxed()
        .shared();
        calls.extend(
            outcomes
                .downgrade()
                .map(|outcomes| (destination.to_owned(), Call { load, outcomes })),
        );
        (0, outcomes)
    }
}

async fn call(
    sink: Arc<dyn Sink>,
    load: Arc<Mutex<Option<Load>>>,
    mut expected: watch::Receiver<usize>,
) -> Arc<[Outcome]> {
    // Rows that have shared a call get their answers together, and come back with their next effects.
    tokio::task::yield_now().await;
    let is_full = || {
        lock(&load)
            .as_ref()
            .is_none_or(|it| it.messages.len() >= MAX_SHARING)
    };
    let company = async {
        while *expected.borrow_and_update() > 0 && !is_full() && expected.changed().await.is_ok() {}
    };
    let _ = timeout(LINGER, company).await;
    let Some(Load { messages, deadline }) = lock(&load).take() else {
        return Arc::default();
    };
    deliver(&*sink, &messages, deadline).await.into()
}
