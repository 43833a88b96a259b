//! Splitting one listing into shares, none of which waits for another.

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;

/// The most items in a batch: as many as one request reads.
const BATCH: usize = 100;
/// The batches that may wait for their share's worker, in all and at least for each share.
const MAX_QUEUED: usize = 48;
const MIN_QUEUED: usize = 8;

/// Gives the future that fills the shares, which must run beside their workers, and each share's
/// batches. `list` gives pages of items, each item with the number of its share.
///
/// One listing serves all shares, and never waits for a slow one. A share that falls too far behind
/// is left out of it, and gets a listing of its own once it has caught up. So an item can come twice.
pub(super) fn share_out<'a, T: Send + 'a>(
    shares: usize,
    list: impl Fn() -> BoxStream<'a, Vec<(usize, T)>> + Copy + Send + 'a,
) -> (BoxFuture<'a, ()>, Vec<BoxStream<'a, Vec<T>>>) {
    let capacity = (MAX_QUEUED / shares.max(1)).max(MIN_QUEUED);
    let (mut senders, mut streams) = (Vec::new(), Vec::new());
    for share in 0..shares {
        // The last place is kept for the `None` that tells the share that it is left out.
        let (sender, mut receiver) = mpsc::channel::<Option<Vec<T>>>(capacity + 1);
        let own = move |page| stream::iter(batches(page, shares).swap_remove(share));
        let queued = stream::poll_fn(move |context| receiver.poll_recv(context));
        let queued = queued.flat_map(move |batch| match batch {
            Some(batch) => stream::iter([batch]).boxed(),
            None => list().flat_map(own).boxed(),
        });
        senders.push(Some(sender));
        streams.push(queued.boxed());
    }
    let fill = async move {
        let mut pages = list();
        while senders.iter().any(Option::is_some)
            && let Some(page) = pages.next().await
        {
            for (sender, batches) in senders.iter_mut().zip(batches(page, shares)) {
                for batch in batches {
                    let Some(open) = sender else { break };
                    let has_room = open.capacity() > 1;
                    if open.try_send(has_room.then_some(batch)).is_err() || !has_room {
                        *sender = None;
                    }
                }
            }
        }
    };
    (fill.boxed(), streams)
}

/// For each share, its items in batches.
fn batches<T>(page: Vec<(usize, T)>, shares: usize) -> Vec<Vec<Vec<T>>> {
    let mut sorted: Vec<Vec<Vec<T>>> = (0..shares).map(|_| Vec::new()).collect();
    for (share, item) in page {
        match sorted[share].last_mut().filter(|batch| batch.len() < BATCH) {
            Some(batch) => batch.push(item),
            None => sorted[share].push(vec![item]),
        }
    }
    sorted
}
