//! Decides which messages go into which call, with no I/O and no clock.

use std::collections::{BTreeMap, VecDeque};

use crate::{Message, Outcome, Profile};

/// The SDK has its own retries beneath these, and the caller's redelivery lies above.
const MAX_ATTEMPTS: u32 = 3;

struct MessageState {
    bytes: usize,
    /// The next message of its FIFO group, which waits for this one.
    successor: Option<usize>,
    /// Why it cannot be sent at all, which is reported when its turn comes.
    fault: Option<String>,
    /// A call with it was refused whole, so it is sent alone to find out whether it was the cause.
    alone: bool,
    failures: u32,
    outcome: Option<Outcome>,
}

/// Entries to [`resume`](Schedule::resume) after a pause.
pub(super) struct Again {
    pub entries: Vec<usize>,
    /// The most that any of them has failed.
    pub failures: u32,
}

pub(super) struct Schedule<'a> {
    profile: &'a Profile,
    entries: Vec<MessageState>,
    /// Holds at most one entry of a FIFO group, and none while another is in flight.
    ready: VecDeque<usize>,
}

impl<'a> Schedule<'a> {
    pub fn new(profile: &'a Profile, messages: &[Message]) -> Self {
        let mut schedule = Self {
            profile,
            entries: Vec::with_capacity(messages.len()),
            ready: VecDeque::new(),
        };
        let fifo = profile.is_fifo();
        let mut last_of_group = BTreeMap::new();
        for (index, message) in messages.iter().enumerate() {
            schedule.entries.push(MessageState {
                bytes: profile.size_of(message),
                successor: None,
                fault: profile.fault_of(message),
                alone: false,
                failures: 0,
                outcome: None,
            });
            let group = message.get_group().filter(|_| fifo);
            match group.and_then(|group| last_of_group.insert(group, index)) {
                Some(previous) => schedule.entries[previous].successor = Some(index),
                None => schedule.admit(index),
            }
        }
        schedule
    }

    fn admit(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        match entry.fault.take() {
            Some(fault) => entry.outcome = Some(Outcome::Never(fault)),
            None => self.ready.push_back(index),
        }
    }

    /// Takes as many ready entries as fit one call. The first is taken whatever its size.
    pub fn next_call(&mut self) -> Option<Vec<usize>> {
        let first = self.ready.pop_front()?;
        let mut call = vec![first];
        let mut bytes = self.entries[first].bytes;
        while !self.entries[first].alone
            && call.len() < self.profile.max_entries()
            && let Some(&next) = self.ready.front()
        {
            bytes += self.entries[next].bytes;
            if self.entries[next].alone || bytes > self.profile.max_call_bytes() {
                break;
            }
            call.extend(self.ready.pop_front());
        }
        Some(call)
    }

    pub fn answered(&mut self, call: &[usize], mut outcomes: Vec<Outcome>) -> Option<Again> {
        if outcomes.len() != call.len() {
            let (given, asked) = (outcomes.len(), call.len());
            let reason = format!("the sink gave {given} outcomes for {asked} messages");
            outcomes = vec![Outcome::Retry(reason); asked];
        }
        if call.len() > 1 && outcomes.iter().all(|o| matches!(o, Outcome::Never(_))) {
            for &index in call {
                self.entries[index].alone = true;
                self.ready.push_back(index);
            }
            return None;
        }
        let mut again = Vec::new();
        for (&index, outcome) in call.iter().zip(outcomes) {
            let entry = &mut self.entries[index];
            let unblocked = entry.successor.filter(|_| outcome == Outcome::Sent);
            if matches!(outcome, Outcome::Retry(_)) {
                entry.failures += 1;
                again.extend((entry.failures < MAX_ATTEMPTS).then_some(index));
            }
            entry.outcome = Some(outcome);
            if let Some(successor) = unblocked {
                self.admit(successor);
            }
        }
        let failures = again.iter().map(|&index| self.entries[index].failures);
        Some(Again {
            failures: failures.max()?,
            entries: again,
        })
    }

    pub fn resume(&mut self, entries: Vec<usize>) {
        self.ready.extend(entries);
    }

    /// Gives every message its outcome, also those that had no turn or no answer.
    pub fn finish(self) -> Vec<Outcome> {
        let mut behind = vec![false; self.entries.len()];
        let outcomes = self.entries.into_iter().enumerate().map(|(index, entry)| {
            let outcome = entry.outcome.unwrap_or_else(|| {
                Outcome::Retry(match behind[index] {
                    true => "an earlier message of its group was not sent".into(),
                    false => "the deadline passed before the destination answered".into(),
                })
            });
            if let Some(successor) = entry.successor {
                behind[successor] = outcome != Outcome::Sent;
            }
            outcome
        });
        outcomes.collect()
    }
}
