//! What the failed conditions of a commit mean.

use futures::future::try_join_all;

use super::DynamoLog;
use super::probe::Health;
use super::route::Route;
use super::space::is_elsewhere;
use crate::commit::extra;
use crate::commit::once::Marker;
use crate::commit::plan::{self, Plan};
use crate::commit::writes::StreamWrite;
use crate::failure::dynamodb::Code;
use crate::stream::seal;
use crate::{EntityId, Error, ErrorKind, Fence};

pub(super) enum Verdict {
    /// The route was wrong and has been corrected, so the commit should be sent again.
    Rerouted,
    /// With the reason, if the codes give one.
    Refused(Option<Error>),
}

/// The part of a transaction in which a condition failed.
enum Suspect<'p, 'a> {
    /// The stream's head is not where the commit expects it.
    Head(&'p StreamWrite<'a>),
    /// The head is as expected, and yet an event lies above it.
    Stray(&'p StreamWrite<'a>),
    /// Something else about the stream, such as its snapshot counter.
    Stream(&'p StreamWrite<'a>),
    Fence(&'a Fence),
}

impl<'a> Suspect<'_, 'a> {
    fn id(&self) -> &'a EntityId {
        match self {
            Self::Head(stream) | Self::Stray(stream) | Self::Stream(stream) => stream.id,
            Self::Fence(fence) => &fence.entity_id,
        }
    }
}

enum Finding {
    Refusal(Error),
    Moved(Box<DynamoLog>),
    /// The fence holds, on a head that is stored as a sealed one.
    SealedFence,
}

struct Failures<'p, 'a> {
    suspects: Vec<Suspect<'p, 'a>>,
    markers: Vec<(&'p Marker<'a>, Code)>,
    extra: Option<usize>,
}

/// Maps the codes that follow the control actions back to the parts of the plan, in order.
fn failures<'p, 'a>(plan: &'p Plan<'a>, codes: &[Code]) -> Failures<'p, 'a> {
    let mut codes = codes.iter().copied();
    let mut suspects = Vec::new();
    for stream in &plan.streams {
        let head = codes.next();
        let mut any_failed = |actions| {
            let failed = codes
                .by_ref()
                .take(actions)
                .filter(|code| *code == Code::Failed);
            failed.count() > 0
        };
        let event_failed = any_failed(stream.events.len());
        let snapshot_failed = any_failed(usize::from(stream.snapshot.is_some()));
        suspects.extend(match head {
            Some(Code::Failed) => Some(Suspect::Head(stream)),
            Some(Code::None) if event_failed => Some(Suspect::Stray(stream)),
            _ => (event_failed || snapshot_failed).then_some(Suspect::Stream(stream)),
        });
    }
    for fence in &plan.fences {
        if codes.next() == Some(Code::Failed) {
            suspects.push(Suspect::Fence(fence));
        }
    }
    let mut markers = Vec::new();
    for marker in &plan.markers {
        // A collision or throttling can mask a failed condition, so any code may mean a duplicate.
        if let Some(code) = codes.next().filter(|code| *code != Code::None) {
            markers.push((marker, code));
        }
        if marker.is_idle {
            codes.next();
        }
    }
    Failures {
        suspects,
        markers,
        extra: codes.position(|code| code == Code::Failed),
    }
}

impl DynamoLog {
    /// `Err` is the failure of a read that the verdict needed.
    pub(super) async fn judge<'a>(
        &self,
        plan: &Plan<'a>,
        route: &mut Route<'a>,
        codes: &[Code],
    ) -> Result<Verdict, Error> {
        let Failures {
            suspects,
            markers,
            extra,
        } = failures(plan, codes);
        for (Marker { id, once, .. }, _) in &markers {
            if let Some(found) = self.find_marker(id, &once.command_id).await? {
                return Ok(Verdict::Refused(Some(once.refusal(id, &found))));
            }
        }
        let findings = suspects.iter().map(|it| route.place(it.id()).examine(it));
        let findings = try_join_all(findings).await?;
        let (mut refusals, mut is_rerouted) = (Vec::new(), false);
        for (id, finding) in suspects.iter().map(Suspect::id).zip(findings) {
            match finding {
                Finding::Refusal(error) => refusals.push(error),
                Finding::Moved(place) => {
                    route.moved.insert(id, *place);
                    is_rerouted = true;
                }
                Finding::SealedFence => is_rerouted |= route.sealed.insert(id),
            }
        }
        if is_rerouted {
            return Ok(Verdict::Rerouted);
        }
        let expired = markers.iter().find(|(_, code)| *code == Code::Failed);
        let expired = expired.map(|(marker, _)| {
            let message = "the command's marker expired during the commit; try again";
            Error::new(ErrorKind::Transient, message).in_stream(marker.id)
        });
        Ok(Verdict::Refused(
            plan::worst(refusals)
                .or(extra.map(extra::failed))
                .or(expired),
        ))
    }

    async fn examine(&self, suspect: &Suspect<'_, '_>) -> Result<Finding, Error> {
        match self.examine_here(suspect).await {
            Err(error) if is_elsewhere(&error) => {
                Ok(Finding::Moved(Box::new(self.follow(suspect.id()).await?)))
            }
            other => other,
        }
    }

    async fn examine_here(&self, suspect: &Suspect<'_, '_>) -> Result<Finding, Error> {
        let is_retained = |stream: &StreamWrite<'_>| self.retention.applies_to(stream.entity_type);
        Ok(Finding::Refusal(match suspect {
            Suspect::Head(stream) => match self.probe(stream.id, is_retained(stream)).await? {
                Health::Healthy(head) => stream.refusal(head),
                Health::Sealed(head) => seal::sealed(stream.id, head),
                Health::Unsettled => Error::conflict(stream.id),
                Health::Drifted(drift) => drift,
            },
            Suspect::Stray(stream) => {
                if is_retained(stream) && self.is_all_expired(stream.id).await? {
                    Error::conflict(stream.id)
                } else {
                    let (stored, derived) = self.heads(stream.id).await?;
                    Error::drift(stream.id, stored.map(|head| head.sequence), derived)
                }
            }
            Suspect::Stream(stream) => Error::conflict(stream.id),
            Suspect::Fence(fence) => {
                let is_retained = self.retention.applies_to(&fence.entity_type);
                match self.probe(&fence.entity_id, is_retained).await? {
                    Health::Drifted(drift) => drift,
                    Health::Sealed(head) if head == fence.head => return Ok(Finding::SealedFence),
                    _ => fence.conflict(),
                }
            }
        }))
    }
}
