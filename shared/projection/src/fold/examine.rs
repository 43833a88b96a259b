//! Making sure that the checkpoints which were just read stand for the events that the log has.

use foldstream_log::{EntityId, Sequence};

use super::Fold;
use super::input::{Input, InputEvents};
use super::step::RowsByKey;
use crate::format::marks::Mark;
use crate::format::row::Row;
use crate::format::skips::Skips;
use crate::pass::{Evidence, Scope};
use crate::reason::Brief;
use crate::{Error, RowOutcome};

impl Fold<'_> {
    /// Ends and fails the inputs for which they do not.
    pub(super) async fn examine(
        &self,
        scope: Scope<'_>,
        rows: &mut RowsByKey,
        inputs: &mut [Input],
    ) -> Result<(), Error> {
        let Scope::Row(key) = scope else {
            return self.pass.end_rewound(Input::lanes(inputs)).await;
        };
        let Some(row) = rows.get_mut(key) else {
            return Ok(());
        };
        for input in inputs {
            let (stream, delivered) = (input.stream().clone(), input.delivered());
            if let InputEvents::InOrder(lane) = &mut input.events {
                lane.restores.reused = row
                    .marks
                    .get(&stream)
                    .map_or(Sequence::ZERO, |it| it.reused);
            }
            let mut is_failed = false;
            if row.unowned.contains(&input.source)
                && let Some(first) = delivered.first()
                && let Err(reason) = self
                    .find_owner(row, input.source, &stream, &delivered)
                    .await?
            {
                self.pass.fail(&stream, *first, reason);
                is_failed = true;
            }
            if is_failed || self.is_rewound(&stream, Some(row), &delivered).await? {
                self.report_row(key, RowOutcome::Failed);
                input.end();
            }
        }
        Ok(())
    }

    /// For checkpoints in the rows. The stream's skips must have been read.
    pub(super) async fn is_rewound(
        &self,
        stream: &EntityId,
        row: Option<&Row>,
        delivered: &[Sequence],
    ) -> Result<bool, Error> {
        let skips = self.pass.skips(stream);
        let marks = row
            .and_then(|it| it.marks.get(stream))
            .into_iter()
            .flat_map(|it| &it.list);
        let evidence = Evidence {
            stream,
            checkpoint: row.map_or(Sequence::ZERO, |it| it.checkpoint(stream)),
            marks: marks.chain(skips.marks()).collect(),
            changed: row.and_then(|it| it.changed),
        };
        let place = (Skips::key(&self.pass.consumer, stream), skips.restores);
        // A row goes on while its stream is parked, so the event that would show a restore may not
        // have come to it yet.
        let newest = delivered
            .last()
            .and_then(|it| self.pass.history.delivered(stream, *it));
        let fading = newest
            .zip(row.and_then(|it| it.marks.get(stream)))
            .map_or(&[][..], |(newest, marks)| {
                marks.fading(&Mark::of(&newest.event))
            });
        self.pass
            .fail_if_rewound(evidence, delivered, fading, place)
            .await
    }

    /// Says whose an adopted row's checkpoint is, now that `stream` has come to it.
    pub(super) async fn find_owner(
        &self,
        row: &mut Row,
        source: usize,
        stream: &EntityId,
        delivered: &[Sequence],
    ) -> Result<Result<(), String>, Error> {
        let (log, namesake) = (self.pass.engine.log(), EntityId::from(row.key.as_str()));
        let checkpoint = row.checkpoint(&namesake);
        let entity_type = self.definition.sources[source].entity_type;
        let is_namesakes = *stream == namesake
            || (namesake.validate().is_ok()
                && log
                    .read_latest(&namesake, 1)
                    .await?
                    .iter()
                    .any(|it| it.entity_type == entity_type));
        if is_namesakes {
            row.set_owner(source, &namesake);
        } else if delivered.last() >= Some(&checkpoint) || log.head(stream).await? >= checkpoint {
            row.set_owner(source, stream);
        } else {
            return Ok(Err(format!(
                "row {:?} has checkpoint {checkpoint} and does not say of which stream, and stream {:?} is too short for it; set the row's stream attribute",
                Brief(&row.key),
                Brief(stream.as_str())
            )));
        }
        Ok(Ok(()))
    }
}
