//! The manifest item: reading it, changing it, and declaring a table writable.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use aws_sdk_dynamodb::operation::put_item::PutItemError;
use jiff::{SignedDuration, Timestamp};

use super::wire::{self, Item, reader};
use super::{CONTENTION, DynamoLog, lock};
use crate::commit::action::{HEAD_SK, MANIFEST_PK};
use crate::manifest::not_migrated;
use crate::{EntityId, Error, ErrorKind, Manifest};

/// The attributes that hold the manifest's three texts.
const TEXTS: [&str; 3] = ["features", "historyDependent", "retention"];

/// Small, since the first item of a stream is usually the answer.
const ITEMS_PER_SCAN: i32 = 100;

/// How long an exclusive log goes by the manifest that it has read.
const MAX_UNCHECKED: SignedDuration = SignedDuration::from_mins(1);

fn decode(item: &Item) -> Result<Manifest, String> {
    let item = reader(item);
    let version = item.integer("version")?.ok_or("`version` is missing")?;
    let [features, history, retention] = TEXTS.map(|name| item.text(name));
    let texts = [features?, history?, retention?].map(Option::unwrap_or_default);
    Manifest::from_texts(version, texts)
}

fn encode(manifest: &Manifest) -> Result<Item, Error> {
    let mut item = wire::key(MANIFEST_PK, 0);
    item.insert("version".into(), wire::number(manifest.version));
    let texts = TEXTS
        .into_iter()
        .zip(manifest.to_texts()?)
        .filter(|(_, text)| text != "[]");
    item.extend(texts.map(|(name, text)| (name.to_owned(), wire::text(text))));
    Ok(item)
}

fn not_initialized() -> Error {
    let message =
        "the events table is not initialized: run the `setup` command, or call `initialize`";
    Error::new(ErrorKind::StoreNotInitialized, message)
}

pub(super) fn manifest_changed() -> Error {
    Error::new(
        ErrorKind::FeatureManifestChanged,
        "the store's manifest has changed; try again",
    )
}

/// A table's manifest as last validated, and when. The lock is held while it is read, so that it is read once.
type Slot = Arc<tokio::sync::Mutex<Option<(Arc<Manifest>, Timestamp)>>>;

/// A slot for the log's own table, and for each that a stream has moved to.
#[derive(Clone, Default)]
pub(super) struct Validated(Arc<Mutex<HashMap<String, Slot>>>);

impl Validated {
    pub(super) fn of(&self, table: &str) -> Slot {
        Arc::clone(lock(&self.0).entry(table.to_owned()).or_default())
    }
}

/// What a scan of the table looks for.
#[derive(Clone, Copy)]
enum Sought {
    AnyStream,
    StreamWithoutHead,
}

impl DynamoLog {
    pub(super) async fn read_manifest(&self) -> Result<Manifest, Error> {
        let item = self
            .get_by_key("read the manifest", wire::key(MANIFEST_PK, 0))
            .await?;
        item.as_ref()
            .map_or_else(|| Ok(Manifest::default()), decode)
            .map_err(Manifest::malformed)
    }

    /// The error for an uninitialized table, where the operation does not initialize it.
    pub(super) fn undeclared(&self) -> fn() -> Error {
        if self.lazy {
            not_migrated
        } else {
            not_initialized
        }
    }

    /// The manifest that writes are conditioned on: the cached one, if there is one.
    pub(super) async fn writable_manifest(&self) -> Result<Arc<Manifest>, Error> {
        let mut validated = self.validated.of(self.table()).lock_owned().await;
        let now = (self.clock)();
        validated.take_if(|(_, read)| {
            self.exclusive && now.duration_since(*read).abs() >= MAX_UNCHECKED
        });
        if let Some((manifest, _)) = &*validated {
            return Ok(Arc::clone(manifest));
        }
        let mut manifest = self.read_manifest().await?;
        if self.lazy && !manifest.is_initialized() {
            self.declare().await?;
            manifest = self.read_manifest().await?;
        }
        manifest.check_writable(self.undeclared())?;
        Ok(Arc::clone(&validated.insert((Arc::new(manifest), now)).0))
    }

    /// Replaces the cached manifest, unless another write has already replaced version `stale`.
    pub(super) async fn revalidate(&self, stale: i64) -> Result<Arc<Manifest>, Error> {
        let mut validated = self.validated.of(self.table()).lock_owned().await;
        let now = (self.clock)();
        validated.take_if(|(manifest, _)| manifest.version == stale);
        if let Some((manifest, _)) = &*validated {
            return Ok(Arc::clone(manifest));
        }
        let manifest = self.read_manifest().await?;
        manifest.check_writable(self.undeclared())?;
        Ok(Arc::clone(&validated.insert((Arc::new(manifest), now)).0))
    }

    /// The error for a write whose check of version `stale` failed.
    pub(super) async fn manifest_moved(&self, stale: i64) -> Error {
        self.revalidate(stale)
            .await
            .err()
            .unwrap_or_else(manifest_changed)
    }

    /// Stores what `edit` makes of the current manifest. Returns the result, and whether it wrote.
    pub(super) async fn edit_manifest(
        &self,
        edit: impl Fn(&Manifest) -> Result<Option<Manifest>, Error>,
    ) -> Result<(Manifest, bool), Error> {
        let mut backoff = CONTENTION.start();
        loop {
            let current = self.read_manifest().await?;
            let Some(next) = edit(&current)? else {
                return Ok((current, false));
            };
            if self.replace_manifest(current.version, &next).await? {
                return Ok((next, true));
            }
            if !backoff.wait().await {
                return Err(manifest_changed());
            }
        }
    }

    async fn replace_manifest(&self, observed: i64, next: &Manifest) -> Result<bool, Error> {
        let request = self
            .client
            .put_item()
            .table_name(self.table())
            .set_return_consumed_capacity(self.wants_capacity())
            .set_item(Some(encode(next)?));
        let request = match observed {
            0 => request.condition_expression("attribute_not_exists(pk)"),
            _ => request
                .condition_expression("version = :observed")
                .expression_attribute_values(":observed", wire::number(observed)),
        };
        let error = match request.send().await {
            Ok(reply) => {
                self.count_write(reply.consumed_capacity.as_slice());
                return Ok(true);
            }
            Err(error) => error,
        };
        match error.as_service_error() {
            Some(
                PutItemError::ConditionalCheckFailedException(_)
                | PutItemError::TransactionConflictException(_),
            ) => Ok(false),
            _ => Err(self.failure("change the manifest", error)),
        }
    }

    pub(super) async fn declare(&self) -> Result<bool, Error> {
        let manifest = self.read_manifest().await?;
        manifest.check_supported()?;
        if manifest.is_initialized() {
            return Ok(false);
        }
        let is_empty = !self.scan_for(Sought::AnyStream).await?;
        if !(is_empty
            && self
                .edit_manifest(|current| Ok(current.declared()))
                .await?
                .1)
        {
            // Either is fine if another caller has initialized the table, and then written to it.
            self.read_manifest().await?.check_writable(not_migrated)?;
            return Ok(false);
        }
        // A writer from before heads existed may have slipped in after the first scan.
        if self.scan_for(Sought::StreamWithoutHead).await? {
            // Whatever came of it, this is not to be tried again: the table would pass for a sound one.
            let withdrawn = self.edit_manifest(|current| Ok(current.withdrawn())).await;
            return Err(
                withdrawn.map_or_else(|error| not_migrated().caused_by(error), |_| not_migrated())
            );
        }
        self.read_manifest().await?.check_supported()?;
        Ok(true)
    }

    async fn scan_for(&self, sought: Sought) -> Result<bool, Error> {
        let request = (self.client.scan().table_name(self.table()))
            .consistent_read(true)
            .projection_expression("pk, sk")
            .set_return_consumed_capacity(self.wants_capacity())
            .limit(ITEMS_PER_SCAN);
        let (mut start, mut cleared) = (None, None);
        loop {
            let reply = request.clone().set_exclusive_start_key(start).send().await;
            let reply = reply.map_err(|error| self.failure("look for streams", error))?;
            self.count_read(reply.consumed_capacity());
            for item in reply.items() {
                let (pk, sk) = reader(item).key().map_err(|why| self.foreign_table(&why))?;
                let id = EntityId::from(pk);
                if id.is_reserved() || cleared.as_ref() == Some(&id) {
                    continue;
                }
                let found = match sought {
                    Sought::AnyStream => true,
                    // The scan may have passed the head's place just before a commit put it there.
                    Sought::StreamWithoutHead => {
                        sk != HEAD_SK
                            && self
                                .get_by_key("read a head", wire::key(pk, HEAD_SK))
                                .await?
                                .is_none()
                    }
                };
                if found {
                    return Ok(true);
                }
                cleared = Some(id);
            }
            start = reply.last_evaluated_key.filter(|key| !key.is_empty());
            if start.is_none() {
                return Ok(false);
            }
        }
    }

    pub(super) fn foreign_table(&self, why: &str) -> Error {
        Error::record(format!(
            "table {:?} holds an item that is not the log's: {why}",
            self.table()
        ))
    }
}
