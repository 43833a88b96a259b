use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use foldstream_lambda::Wiring;
use foldstream_lambda::trigger::{Batch, Content};
use foldstream_log::{DynamoLog, EntityId, Event, Sequence};
use foldstream_messaging::{Message, Outcome, Sink, deliver};
use foldstream_projection::{Application, Consumer, Engine, Span};
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::Instant;

use crate::consent::Consent;
use crate::error::{Error, Result};
use crate::input::Input;
use crate::input::failed_batch::FailedBatch;
use crate::options::{Options, Uses};
use crate::output::{self, count};

const STREAMS_AT_ONCE: usize = 8;
const EVENTS_PER_SEND: usize = 10;
const TIME_LIMIT: Duration = Duration::from_secs(3_600);

/// Make up for stream batches that Lambda has given up on
///
/// Catches every projection and FIFO destination up with the events that the files name. Unless it
/// was the projector that failed, those events also go to the standard destinations. They are
/// taken from the log. It is safe beside live traffic, and safe to repeat.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  foldstream heal failed-batches/* --stack shop --dry-run")]
pub(super) struct Command {
    /// Files from the bucket of failed batches
    #[arg(required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    consent: Consent,
}

/// What the files say of one stream.
#[derive(Default)]
struct Missed {
    entity_types: BTreeSet<String>,
    last: Sequence,
    /// The events that the publisher may have missed.
    unpublished: BTreeSet<Sequence>,
}

#[derive(Default)]
struct Healed {
    folded: u64,
    published: u64,
    /// What could not be healed, in words.
    faults: Vec<String>,
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let wiring = options.connect(Uses::LogAndViews).await?;
        let (mut missed, mut all) = (BTreeMap::new(), Healed::default());
        for file in &self.files {
            read(&Input::read(file)?, &wiring, &mut missed, &mut all.faults).await?;
        }
        let engine = wiring.engine(application).await?;
        engine.check_build().await?;
        let (streams, dry_run) = (count(missed.len(), "stream"), self.consent.dry_run);
        let unpublished: usize = missed.values().map(|it| it.unpublished.len()).sum();
        self.consent.ask(format_args!(
            "catch up with {streams}, and publish {} again",
            count(unpublished, "event")
        ))?;

        let healer = Healer::new(engine, &wiring, dry_run).await?;
        if unpublished > 0 && healer.ordered.is_empty() && healer.standard.is_empty() {
            all.faults.push(
                "the publisher has missed events, and none of its destinations is set".into(),
            );
        }
        let work = missed
            .iter()
            .map(|(stream, missed)| healer.heal(stream, missed));
        let mut results = stream::iter(work).buffered(STREAMS_AT_ONCE);
        while let Some(one) = results.next().await {
            (all.folded, all.published) = (all.folded + one.folded, all.published + one.published);
            all.faults.extend(one.faults);
        }

        let Healed {
            folded,
            published,
            faults,
        } = all;
        let verb = if dry_run { "Would heal" } else { "Healed" };
        options.print(
            format_args!("{verb} {streams}: {folded} folded, {published} published."),
            json!({"dryRun": dry_run, "streams": missed.len(), "folded": folded, "published": published, "faults": faults}),
        )?;
        faults.iter().for_each(output::warning);
        match faults.is_empty() {
            true => Ok(()),
            false => Err(Error::new(
                "not all was healed; keep the files, and run this again once that is mended",
            )),
        }
    }
}

/// Takes in one file, but for the records of other key spaces.
async fn read(
    input: &Input,
    wiring: &Wiring,
    missed: &mut BTreeMap<EntityId, Missed>,
    faults: &mut Vec<String>,
) -> Result<()> {
    let name = &input.name;
    let failed = FailedBatch::read(input)?.ok_or_else(|| {
        Error::new(format!(
            "{name} is not a file from the bucket of failed batches"
        ))
    })?;
    let batch =
        Batch::parse(&failed.payload).map_err(|why| Error::new(format!("{name}: {why}")))?;
    // The function's name begins with the stack's, which could hold any of these words.
    let function = failed.function.to_lowercase();
    let [projector, publisher, mirror] =
        ["projector", "publisher", "mirror"].map(|it| function.rfind(it));
    if mirror > projector.max(publisher) {
        faults.push(format!(
            "{name} is a batch of the mirror's: run `mirror --load`, and then delete it"
        ));
        return Ok(());
    }
    let is_projectors = projector > publisher;
    let table = wiring
        .key_space()?
        .map(|it| DynamoLog::in_space(aws_sdk_dynamodb::Client::new(wiring.sdk()), it));
    for ((number, record), content) in (1..).zip(batch.records()).zip(batch.contents()) {
        if let Some((table, key)) = table.as_ref().zip(record.key())
            && !table.owns_key(key).await?
        {
            continue;
        }
        match content {
            Content::Event(event) => {
                let stream = missed.entry(event.entity_id.clone()).or_default();
                stream.entity_types.insert(event.entity_type.clone());
                stream.last = stream.last.max(event.sequence);
                stream
                    .unpublished
                    .extend((!is_projectors).then_some(event.sequence));
            }
            Content::Broken(why) => faults.push(format!("{name}, record {number}: {why}")),
            _ => {}
        }
    }
    Ok(())
}

struct Healer {
    engine: Engine,
    ordered: Vec<Consumer>,
    /// Each with the envelopes' source.
    standard: Vec<(Arc<dyn Sink>, String)>,
    dry_run: bool,
}

impl Healer {
    async fn new(engine: Engine, wiring: &Wiring, dry_run: bool) -> Result<Self> {
        let (mut ordered, mut standard) = (Vec::new(), Vec::new());
        for (name, target) in wiring.config().destinations()? {
            let sink = wiring.sink(name, &target).await?;
            match target.is_fifo() {
                true => ordered.push(Consumer::Publisher {
                    destination: sink.profile().name().to_owned(),
                }),
                false => standard.push((sink, wiring.config().event_source()?)),
            }
        }
        let engine = if dry_run { engine.dry_run() } else { engine };
        Ok(Self {
            engine,
            ordered,
            standard,
            dry_run,
        })
    }

    async fn heal(&self, stream: &EntityId, missed: &Missed) -> Healed {
        let (application, types) = (self.engine.application(), &missed.entity_types);
        let folding = application.projections().map(|(_, it)| it);
        let folding =
            folding.filter(|consumer| types.iter().any(|it| application.folds(consumer, it)));
        let is_published = types
            .iter()
            .any(|it| application.filter().matches_entity_type(it));
        let (mut healed, deadline) = (Healed::default(), Instant::now() + TIME_LIMIT);
        for consumer in folding.chain(self.ordered.iter().filter(|_| is_published).cloned()) {
            let progress = self
                .engine
                .catch_up(&consumer, stream, Span::ALL.through(missed.last), deadline)
                .await;
            healed.folded += progress.counts.folded;
            healed.published += progress.counts.published;
            healed.faults.extend(
                progress
                    .complete()
                    .err()
                    .map(|it| Error::from(it).to_string()),
            );
        }
        for sequences in Vec::from_iter(&missed.unpublished).chunks(EVENTS_PER_SEND) {
            let mut events = Vec::new();
            for sequence in sequences {
                match self.stored(stream, **sequence).await {
                    Ok(event) => {
                        events.extend(Some(event).filter(|it| application.filter().matches(it)))
                    }
                    Err(error) => healed.faults.push(error.to_string()),
                }
            }
            self.send(&events, &mut healed, deadline).await;
        }
        healed
    }

    async fn stored(&self, stream: &EntityId, sequence: Sequence) -> Result<Event> {
        let mut page = self
            .engine
            .log()
            .read_page(stream, sequence.previous(), Some(sequence), 1)
            .await?;
        page.events.pop().ok_or_else(|| {
            Error::new(format!(
                "the log lacks event {sequence} of {:?}, so only the file has it",
                stream.as_str()
            ))
        })
    }

    async fn send(&self, events: &[Event], healed: &mut Healed, deadline: Instant) {
        for (sink, source) in &self.standard {
            let messages = Vec::from_iter(
                events
                    .iter()
                    .map(|it| Message::for_event(it, source, sink.profile())),
            );
            let outcomes = match self.dry_run {
                true => vec![Outcome::Sent; messages.len()],
                false => deliver(&**sink, &messages, deadline).await,
            };
            for (event, outcome) in events.iter().zip(outcomes) {
                match outcome {
                    Outcome::Sent => healed.published += 1,
                    Outcome::Retry(why) | Outcome::Never(why) => {
                        healed.faults.push(format!(
                            "{} did not take {:?}: {why}",
                            sink.profile().name(),
                            event.id
                        ));
                    }
                }
            }
        }
    }
}
