//! Effects that are claimed in their row's transaction, and sent while the fold goes on.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use futures::{Stream, stream};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::post::{Post, Ticket};
use crate::format::outbox::{Head, Lease};
use crate::format::sweep::due_after;
use crate::mutex::lock;
use crate::{Engine, RowId};

/// For each row that is folded at once. Sending and finishing take two round trips to the fold's
/// one, and past this a slow destination would only let the leases run out.
const CLAIMS_PER_PLACE: usize = 4;

/// One pass's line from its steps to its drainer.
#[derive(Default)]
pub(crate) struct Dispatch {
    pub(crate) post: Post,
    /// While somebody takes claims, and until when they may send.
    line: Mutex<Option<(mpsc::UnboundedSender<Claimed>, Instant)>>,
    /// Each offer and each claim that is not yet given back holds a clone.
    places: Arc<()>,
    /// A drain has used up its time and sent nothing, so further effects are left to the sweep.
    has_timed_out: AtomicBool,
}

/// The terms for one transaction.
pub(crate) struct Offer {
    token: String,
    until: i64,
    made: Instant,
    _ticket: Ticket,
    _place: Arc<()>,
}

/// An outbox whose claim is stored.
pub(crate) struct Claimed {
    pub(super) row: RowId,
    pub(super) head: Head,
    /// No later than the lease began.
    pub(super) since: Instant,
    pub(super) ticket: Ticket,
    pub(super) place: Arc<()>,
}

impl Offer {
    pub(crate) fn has_claimed(&self, head: &Head) -> bool {
        head.claim.as_ref() == Some(&self.token)
    }

    pub(crate) fn lease(&self) -> Lease<'_> {
        Lease {
            token: &self.token,
            until: self.until,
        }
    }
}

impl Dispatch {
    /// Gives the claims that are stored from now until [`close`](Self::close).
    pub(crate) fn open(&self, stop: Instant) -> impl Stream<Item = Claimed> + use<> {
        let (sender, mut claims) = mpsc::unbounded_channel();
        *lock(&self.line) = Some((sender, stop));
        stream::poll_fn(move |context| claims.poll_recv(context))
    }

    pub(crate) fn close(&self) {
        *lock(&self.line) = None;
    }

    /// `Some` if an effect for `destination` could be sent straight away.
    pub(crate) fn offer(&self, engine: &Engine, destination: &str) -> Option<Offer> {
        let (settings, made) = (engine.settings(), Instant::now());
        let is_open = lock(&self.line)
            .as_ref()
            .is_some_and(|(_, stop)| made < *stop);
        let destination = engine.application().destinations.get(destination)?;
        // Claims that queued for a handler would each start a call just before their time is up.
        let most = destination
            .concurrency()
            .unwrap_or(settings.concurrency.saturating_mul(CLAIMS_PER_PLACE));
        let (has_room, is_connected) = (
            Arc::strong_count(&self.places) <= most,
            destination.is_connected(),
        );
        (is_open
            && has_room
            && is_connected
            && !settings.drain_time.is_zero()
            && !self.has_timed_out())
        .then(|| Offer {
            token: ulid::Ulid::generate().to_string(),
            until: due_after(engine.now(), settings.lease),
            made,
            _ticket: self.post.expect(),
            _place: Arc::clone(&self.places),
        })
    }

    /// Passes on an outbox that a transaction has added to. False if it did not claim it.
    pub(crate) fn hand_over(&self, offer: &Offer, row: RowId, head: &Head) -> bool {
        let line = lock(&self.line);
        let Some((sender, _)) = line.as_ref().filter(|_| offer.has_claimed(head)) else {
            return false;
        };
        let (head, since, ticket) = (head.clone(), offer.made, self.post.expect());
        sender
            .send(Claimed {
                row,
                head,
                since,
                ticket,
                place: Arc::clone(&self.places),
            })
            .is_ok()
    }

    pub(crate) fn has_timed_out(&self) -> bool {
        self.has_timed_out.load(Relaxed)
    }

    pub(crate) fn time_out(&self) {
        self.has_timed_out.store(true, Relaxed);
    }
}
