//! Sending to destinations that keep no order, and so need no state.

use std::sync::Arc;

use foldstream_log::Event;
use foldstream_messaging::{EventFilter, Message, Outcome, Sink, deliver};
use futures::future::join_all;
use tokio::time::Instant;

/// The bytes of events whose messages exist at one time, over all destinations. A message in
/// flight is held several times over: as an envelope, as the SDK's input and as the request.
const WINDOW_BYTES: usize = 2 << 20;
/// Roughly what an envelope and its attributes add to the payload.
const ENVELOPE_BYTES: usize = 768;

pub(super) struct Standard {
    pub sinks: Vec<Arc<dyn Sink>>,
    pub source: String,
}

impl Standard {
    /// Sends the events that match, and gives each one's outcome over all destinations, and how
    /// many messages were accepted. An event that does not match has the outcome `Sent`.
    pub(super) async fn send(
        &self,
        events: &[Event],
        filter: &EventFilter,
        deadline: Instant,
    ) -> (Vec<Outcome>, u64) {
        let windows = windows(events, filter, WINDOW_BYTES / self.sinks.len().max(1));
        // Each list of copies is one event, which is sent once.
        let same = |a: &usize, b: &usize| events[*a] == events[*b];
        let windows: Vec<Vec<_>> = windows
            .iter()
            .map(|it| it.chunk_by(same).collect())
            .collect();
        let mut sends = Vec::new();
        for sink in &self.sinks {
            let windows = &windows;
            // Each goes at its own pace, so that one which hangs keeps nothing from the others.
            sends.push(async move {
                let mut results = Vec::new();
                for window in windows {
                    let message = |copies: &&[usize]| {
                        Message::for_event(&events[copies[0]], &self.source, sink.profile())
                    };
                    let messages: Vec<_> = window.iter().map(message).collect();
                    results.extend(deliver(&**sink, &messages, deadline).await);
                }
                results
            });
        }
        let (mut outcomes, mut accepted) = (vec![Outcome::Sent; events.len()], 0);
        for (sink, results) in self.sinks.iter().zip(join_all(sends).await) {
            for (copies, result) in windows.iter().flatten().zip(results) {
                accepted += u64::from(result == Outcome::Sent);
                for &index in *copies {
                    merge(
                        &mut outcomes[index],
                        &result,
                        &events[index],
                        sink.profile().name(),
                    );
                }
            }
        }
        (outcomes, accepted)
    }
}

/// Cuts the matching events into runs of about `bytes`, each sorted by stream and sequence.
///
/// The runs follow the batch's order, so that one which runs out of time has finished its
/// earliest records, and its stream moves on.
fn windows(events: &[Event], filter: &EventFilter, bytes: usize) -> Vec<Vec<usize>> {
    let mut matching: Vec<_> = (0..events.len())
        .filter(|index| filter.matches(&events[*index]))
        .collect();
    sort_within_streams(events, &mut matching);
    let mut windows: Vec<Vec<usize>> = Vec::new();
    let mut room = 0;
    for index in matching {
        let size = events[index].payload.len() + ENVELOPE_BYTES;
        match windows.last_mut() {
            Some(window) if size <= room => window.push(index),
            _ => {
                windows.push(vec![index]);
                room = bytes;
            }
        }
        room = room.saturating_sub(size);
    }
    for window in &mut windows {
        window.sort_by_key(|index| (&events[*index].entity_id, events[*index].sequence));
    }
    windows
}

/// Puts each stream's events in sequence, in the places that the stream has in the list.
fn sort_within_streams(events: &[Event], list: &mut [usize]) {
    let mut places: Vec<_> = (0..list.len()).collect();
    places.sort_by_key(|place| &events[list[*place]].entity_id);
    let mut sorted: Vec<_> = places.iter().map(|place| list[*place]).collect();
    sorted.sort_by_key(|index| (&events[*index].entity_id, events[*index].sequence));
    for (place, index) in places.into_iter().zip(sorted) {
        list[place] = index;
    }
}

/// Adds one destination's result to an event's outcome. Something to retry outranks a refusal.
fn merge(outcome: &mut Outcome, result: &Outcome, event: &Event, destination: &str) {
    let refusal = |reason| {
        format!(
            "{destination} can never take the event {}: {reason}",
            event.id
        )
    };
    *outcome = match (&*outcome, result) {
        (Outcome::Retry(_), _) | (_, Outcome::Sent) => return,
        (_, Outcome::Retry(cause)) => Outcome::Retry(format!("sending to {destination}: {cause}")),
        (Outcome::Sent, Outcome::Never(reason)) => Outcome::Never(refusal(reason)),
        (Outcome::Never(earlier), Outcome::Never(reason)) => {
            Outcome::Never(format!("{earlier}; {}", refusal(reason)))
        }
    };
}

#[cfg(test)]
mod tests {
    use foldstream_log::Sequence;

    use super::*;

    fn event(stream: &str, sequence: i64) -> Event {
        Event::new(stream, Sequence::new(sequence), "order", "order:placed", "")
    }

    #[test]
    fn windows_follow_the_batch_and_keep_each_stream_in_sequence() {
        let events = [
            event("z", 3),
            event("y", 1),
            event("a", 1),
            event("z", 2),
            event("z", 1),
        ];
        let windows = windows(&events, &EventFilter::default(), 2 * ENVELOPE_BYTES);
        let ids: Vec<Vec<_>> = windows
            .iter()
            .map(|window| window.iter().map(|index| &events[*index].id).collect())
            .collect();
        assert_eq!(ids, [vec!["y:1", "z:1"], vec!["a:1", "z:2"], vec!["z:3"]]);
    }

    #[test]
    fn an_event_larger_than_a_window_has_one_to_itself() {
        assert_eq!(
            windows(&[event("a", 1), event("a", 2)], &EventFilter::default(), 1),
            [[0], [1]]
        );
    }

    #[test]
    fn an_event_is_given_up_only_once_no_destination_is_left_to_retry() {
        let (retry, never) = (
            Outcome::Retry("down".into()),
            Outcome::Never("too large".into()),
        );
        for results in [[&retry, &never], [&never, &retry], [&retry, &Outcome::Sent]] {
            let mut outcome = Outcome::Sent;
            results
                .iter()
                .for_each(|result| merge(&mut outcome, result, &event("a", 1), "topic"));
            assert_eq!(outcome, Outcome::Retry("sending to topic: down".into()));
        }
    }
}
