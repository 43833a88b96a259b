//! Erasing the personal data of a stream from the log and the views table.
//!
//! The order of the steps is what keeps the data from coming back:
//!
//! 1. The [survey](survey) tries the [redaction](redaction) on the whole stream, and writes nothing.
//! 2. The erasure is [recorded](records) as unfinished.
//! 3. Every version is caught up, so that no delivery is left that it would fold.
//! 4. The events are rewritten.
//! 5. The [copies](copies) go: rows are rebuilt, which also fails the guard of whoever read one
//!    earlier, and the snapshot is replaced, which does the same to a command.
//! 6. The survey is made again. If personal data was appended meanwhile, so are the other steps.
//!
//! A version or a FIFO destination that has never seen the stream has no checkpoint to protect it
//! from an old delivery. So [`deliveries`] takes personal data from the log, and not as delivered.

mod copies;
mod deliveries;
mod records;
mod redaction;
mod survey;

use foldstream_log::{EntityId, Erasure, Read, Sequence};
use futures::{TryStreamExt, future};
use tokio::time::Instant;

pub(crate) use self::redaction::Redaction;
use self::survey::{Survey, refusal, refusal_at};
use crate::deadline::by;
use crate::{Engine, Error, ErrorKind, Span};

/// Each further round means that personal data was appended during the one before.
const MAX_ROUNDS: usize = 8;
const REWRITES_AT_ONCE: usize = 8;

/// A request to erase one stream.
#[derive(Clone, Debug)]
#[must_use]
pub struct Erase {
    stream: EntityId,
    principal: bool,
    unreadable: bool,
    earlier: Option<Erasure>,
}

impl Erase {
    /// Redacts the payloads of all the stream's events, and whatever an earlier erasure of it did.
    pub fn new(stream: impl Into<EntityId>) -> Self {
        Self {
            stream: stream.into(),
            principal: false,
            unreadable: false,
            earlier: None,
        }
    }

    /// Repeats a [recorded](Engine::erasures) erasure. Events that came after it stay as they are.
    pub fn again(erasure: Erasure) -> Self {
        let request = Self::new(&erasure.entity_id);
        Self {
            earlier: Some(erasure),
            ..request
        }
    }

    /// Also takes `principalId` and `address` out of every event.
    pub fn with_principal(self) -> Self {
        Self {
            principal: true,
            ..self
        }
    }

    /// Also erases the whole payload of events that do not decode or are of an unknown type.
    pub fn with_unreadable(self) -> Self {
        Self {
            unreadable: true,
            ..self
        }
    }
}

/// What an erasure does with a stream's snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SnapshotChange {
    /// There is none.
    Absent,
    /// It is made afresh by the [listed aggregate](crate::Application::aggregate).
    Replaced,
    /// The application lists no aggregate that could make it.
    Deleted,
}

/// What the erasure of one stream did, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "an erasure with leftovers has not erased the stream"]
pub struct Erased {
    /// Its record.
    pub erasure: Erasure,
    /// Events that were rewritten.
    pub events: u64,
    /// What became of the snapshot.
    pub snapshot: SnapshotChange,
    /// Rows that were rebuilt.
    pub rows: u64,
    /// Copies of skipped effects that were deleted.
    pub skipped_effects: u64,
    /// What was kept because this application does not know it, in words.
    pub kept: Vec<String>,
    /// What may still hold the data, in words. Settle each, and erase the stream again.
    pub leftovers: Vec<String>,
}

impl Erased {
    /// The same, if nothing is left over.
    ///
    /// # Errors
    ///
    /// [`Unerasable`](ErrorKind::Unerasable), naming the leftovers.
    pub fn complete(self) -> Result<Self, Error> {
        match self.leftovers.is_empty() {
            true => Ok(self),
            false => {
                let message = format!(
                    "stream {:?} is not wholly erased: {}",
                    self.erasure.entity_id.as_str(),
                    self.leftovers.join("; ")
                );
                Err(Error::new(ErrorKind::Unerasable, message))
            }
        }
    }
}

/// One stream's erasure under way.
struct Errand {
    /// Whether it covers the events that are appended while it runs.
    follows_head: bool,
    survey: Survey,
    erased: Erased,
}

impl Errand {
    /// What the next survey is to cover.
    fn scope(&self) -> Erasure {
        let mut scope = self.erased.erasure.clone();
        if self.follows_head {
            (scope.through, scope.newest) = (Sequence::new(i64::MAX), None);
        }
        scope
    }

    fn take(&mut self, survey: Survey) {
        let erasure = &mut self.erased.erasure;
        if self.follows_head {
            (erasure.through, erasure.newest) = (survey.head, survey.newest);
        }
        self.survey = survey;
    }
}

impl Engine {
    /// Says what [`erase`](Self::erase) would do, as far as that can be known beforehand. It only reads.
    ///
    /// # Errors
    ///
    /// As `erase` does before it writes anything.
    pub async fn check_erase(&self, requests: &[Erase]) -> Result<Vec<Erased>, Error> {
        let mut results = Vec::new();
        for request in requests {
            let mut errand = self.prepare_erasure(request).await?;
            errand.erased.events = errand.survey.to_rewrite;
            self.foresee_copies(&mut errand).await?;
            results.push(errand.erased);
        }
        Ok(results)
    }

    /// Takes what the application calls [personal](crate::Application::redact) out of these streams'
    /// events, snapshots and rows. It is safe beside live traffic, and safe to repeat.
    ///
    /// Check each result with [`Erased::complete`]. Effects that the streams still owed are sent
    /// first, as they would have been anyway; nothing is sent again.
    ///
    /// # Errors
    ///
    /// [`Unerasable`](ErrorKind::Unerasable), before anything is written, if a stream has no events
    /// or no redaction, is parked, or would no longer decode and fold. After any other error, call it again.
    pub async fn erase(&self, requests: &[Erase], deadline: Instant) -> Result<Vec<Erased>, Error> {
        if self.is_dry {
            return self.check_erase(requests).await;
        }
        let work = async {
            let mut errands = Vec::new();
            for request in requests {
                errands.push(self.prepare_erasure(request).await?);
            }
            for errand in &mut errands {
                self.erase_stream(errand, deadline).await?;
            }
            // Rows that several of the streams feed are clean only now.
            self.compare_shared_rows(&mut errands).await?;
            for errand in &mut errands {
                self.name_other_holders(errand).await?;
                errand.erased.erasure.finished = errand.erased.leftovers.is_empty();
                self.record_erasure(&errand.erased.erasure).await?;
            }
            Ok(errands.into_iter().map(|it| it.erased).collect())
        };
        by(deadline, Box::pin(work)).await
    }

    async fn prepare_erasure(&self, request: &Erase) -> Result<Errand, Error> {
        let stream = &request.stream;
        stream
            .validate()
            .map_err(|error| Error::invalid(error.to_string()))?;
        let recorded = self.recorded_erasure(stream).await?;
        let mut erasure = Erasure::new(stream, self.now(), Sequence::ZERO);
        (erasure.principal, erasure.unreadable) = (request.principal, request.unreadable);
        for known in recorded.iter().chain(&request.earlier) {
            erasure.principal |= known.principal;
            erasure.unreadable |= known.unreadable;
        }
        if let Some(earlier) = &request.earlier {
            (erasure.at, erasure.through) = (earlier.at, earlier.through);
            erasure.newest = earlier.newest;
        }
        let mut errand = Errand {
            follows_head: request.earlier.is_none(),
            survey: Survey::default(),
            erased: Erased {
                erasure,
                events: 0,
                snapshot: SnapshotChange::Absent,
                rows: 0,
                skipped_effects: 0,
                kept: Vec::new(),
                leftovers: Vec::new(),
            },
        };
        errand.take(self.survey(&errand.scope()).await?);
        let erasure = &errand.erased.erasure;
        if errand.follows_head && errand.survey.head == Sequence::ZERO {
            return Err(refusal(erasure, "the log has no such stream"));
        }
        for consumer in errand.survey.rows.keys() {
            if let Some(note) = self.note(consumer, stream).await? {
                let why = format!(
                    "{consumer} is parked at event {}; retry or skip that first",
                    note.from
                );
                return Err(refusal(erasure, why));
            }
        }
        errand.erased.snapshot = self.check_snapshot(&errand).await?;
        Ok(errand)
    }

    async fn erase_stream(&self, errand: &mut Errand, deadline: Instant) -> Result<(), Error> {
        for _ in 0..MAX_ROUNDS {
            let erasure = errand.erased.erasure.clone();
            self.record_erasure(&erasure).await?;
            let span = Span::ALL.through(errand.survey.head);
            for consumer in &errand.survey.followers {
                self.catch_up(consumer, &erasure.entity_id, span, deadline)
                    .await
                    .complete()?;
            }
            if errand.survey.to_rewrite > 0 {
                errand.erased.events += self.rewrite(&erasure).await?;
                // This stops a rekey that has copied the old events, unless the next survey sees its copies.
                self.log().record_erasure(&erasure).await?;
            }
            self.clean_rows(errand, deadline).await?;
            self.clean_snapshot(errand).await?;
            let survey = self.survey(&errand.scope()).await?;
            if survey.to_rewrite == 0 {
                return Ok(());
            }
            errand.take(survey);
        }
        let message = format!(
            "personal data keeps being appended to stream {:?}",
            errand.erased.erasure.entity_id.as_str()
        );
        Err(Error::new(ErrorKind::Contended, message))
    }

    /// An event that has changed meanwhile is left for the next survey to find.
    async fn rewrite(&self, erasure: &Erasure) -> Result<u64, Error> {
        let log = self.log();
        let rewrite = |old| async move {
            let redacted = self.application().redacted(&old, erasure);
            match redacted
                .map_err(|why| refusal_at(erasure, &old, why))?
                .event
            {
                Some(new) => Ok(log.rewrite_event(&old, &new).await?),
                None => Ok::<_, Error>(false),
            }
        };
        let events = log.read(Read::new(&erasure.entity_id).through(erasure.through));
        let rewrites = events
            .map_err(Error::from)
            .map_ok(rewrite)
            .try_buffer_unordered(REWRITES_AT_ONCE);
        rewrites
            .try_fold(0, |count, is_done| future::ok(count + u64::from(is_done)))
            .await
    }
}
