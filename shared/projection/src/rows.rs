//! Reading rows.

use std::marker::PhantomData;
use std::num::NonZeroU8;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldstream_log::{Position, Segment};
use futures::stream::{self, BoxStream, StreamExt};
use jiff::Timestamp;

use crate::definition::{Definition, typed};
use crate::fold::Fold;
use crate::follower::Follower;
use crate::format::row::{self, Row};
use crate::format::{Fields, keys};
use crate::store::reads::Reader;
use crate::store::{Item, Query, Range, Scan, ViewStore};
use crate::{Application, Consumer, Engine, Error, ErrorKind, Projection, Settings};

/// A page also ends at 1 MB.
const ITEMS_PER_PAGE: usize = 1_000;

/// A row, with what the engine knows about it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stored<R> {
    /// Its key.
    pub key: String,
    /// Its fields.
    pub row: R,
    /// Rises with every write.
    pub revision: i64,
    /// The time of the event that created it. An adopted row may lack both times.
    pub created: Option<Timestamp>,
    /// The time of the newest event that changed it.
    pub changed: Option<Timestamp>,
}

/// A read of one value of an index.
#[derive(Clone, Debug)]
#[must_use]
pub struct IndexQuery {
    index: String,
    partition: String,
    range: Range,
    descending: bool,
    limit: usize,
    cursor: Option<String>,
}

impl IndexQuery {
    /// The first 100 rows that `index` has under `partition`, in the order of their sort text.
    pub fn new(index: impl Into<String>, partition: impl Into<String>) -> Self {
        Self {
            index: index.into(),
            partition: partition.into(),
            range: Range::All,
            descending: false,
            limit: 100,
            cursor: None,
        }
    }

    /// Only rows whose sort text starts with `prefix`.
    pub fn prefix(self, prefix: &str) -> Self {
        Self {
            range: Range::Prefix(keys::index_sort(prefix)),
            ..self
        }
    }

    /// Only rows whose sort text is from `low` through `high`.
    pub fn between(self, low: &str, high: &str) -> Self {
        Self {
            range: Range::Between(keys::index_sort(low).into(), keys::index_sort(high).into()),
            ..self
        }
    }

    /// The highest sort text first.
    pub fn descending(self) -> Self {
        Self {
            descending: true,
            ..self
        }
    }

    /// At most this many rows on the page, and at least one. A page also ends at 1 MB.
    pub fn limit(self, limit: usize) -> Self {
        Self {
            limit: limit.max(1),
            ..self
        }
    }

    /// Goes on from [`RowPage::cursor`] of the same query.
    pub fn after(self, cursor: Option<String>) -> Self {
        Self { cursor, ..self }
    }
}

/// A page of an index.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowPage<R> {
    /// The rows. Only a missing cursor means that there are no more.
    pub rows: Vec<Stored<R>>,
    /// Where the next page starts. It is URL-safe, and holds the last row's keys in a readable form.
    pub cursor: Option<String>,
}

/// Reads one projection's rows. A removed row reads as absent.
///
/// ```
/// # use foldstream_log::DomainEvent;
/// # use foldstream_projection::declare::*;
/// # #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// # enum AccountEvent { Deposited { cents: i64 } }
/// # impl DomainEvent for AccountEvent { const ENTITY_TYPE: &'static str = "account"; }
/// # #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
/// # struct Balance { cents: i64 }
/// use std::sync::Arc;
///
/// use foldstream_log::{Append, EventLog, MemoryLog};
/// use foldstream_projection::{operate::Engine, read::Rows, store::MemoryViews};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let balances = || Projection::new("balances", 1).source(Source::new(|_, AccountEvent::Deposited { cents }: &_, _| Ok(Change::put(Balance { cents: *cents }))));
/// let (log, views) = (Arc::new(MemoryLog::new()), Arc::new(MemoryViews::new()));
/// let engine = Engine::builder(Application::new().projector(balances()), log.clone(), views.clone()).build()?;
/// let position = log.append(Append::of("a-1", &[AccountEvent::Deposited { cents: 5 }])?).await?;
///
/// // Nothing has been delivered yet, and a reader that names its write still sees it.
/// let rows = Rows::new(balances(), views);
/// assert!(rows.get("a-1").await?.is_none());
/// assert_eq!(rows.get_at_least("a-1", &position, &engine).await?.unwrap().row.cents, 5);
/// # Ok(())
/// # }
/// ```
pub struct Rows<R> {
    definition: Definition,
    views: Arc<dyn ViewStore>,
    row: PhantomData<fn() -> R>,
}

impl Rows<Item> {
    /// A reader that gives rows as their stored attributes, for tools that do not know the type.
    /// It cannot [fold](Self::get_at_least).
    ///
    /// # Errors
    ///
    /// If the application lacks the projection.
    pub fn untyped(
        application: &Application,
        projection: &Consumer,
        views: Arc<dyn ViewStore>,
    ) -> Result<Self, Error> {
        let definition = Definition {
            decode: |item| Ok(Arc::new(item)),
            ..(**application.definition(projection)?).clone()
        };
        Ok(Self {
            definition,
            views,
            row: PhantomData,
        })
    }
}

impl<R: Clone + 'static> Rows<R> {
    /// A reader of `projection`'s rows in `views`.
    pub fn new(projection: Projection<R>, views: Arc<dyn ViewStore>) -> Self {
        Self {
            definition: projection.definition,
            views,
            row: PhantomData,
        }
    }

    /// Reads a row, strongly consistently.
    ///
    /// # Errors
    ///
    /// If the key is empty or too long, the store cannot be read, or the row no longer decodes.
    pub async fn get(&self, key: &str) -> Result<Option<Stored<R>>, Error> {
        Ok(self.get_many(&[key]).await?.pop().flatten())
    }

    /// Reads any number of rows, 100 to a request, and answers in the order of the keys.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get).
    pub async fn get_many(
        &self,
        keys: &[impl AsRef<str> + Sync],
    ) -> Result<Vec<Option<Stored<R>>>, Error> {
        let locations = keys
            .iter()
            .map(|key| row::locate(&self.definition, key.as_ref()))
            .collect::<Result<Vec<_>, _>>();
        let locations = locations.map_err(Error::invalid)?;
        let items = Reader(&*self.views, Settings::default().conflicts)
            .all(&locations)
            .await?;
        let rows = keys.iter().zip(locations).zip(items);
        rows.map(|((key, location), item)| {
            stored(Row::decode(
                &self.definition,
                key.as_ref().to_owned(),
                location,
                item,
            ))
        })
        .collect()
    }

    /// Reads a row that is at least as new as `position`, which an append returned.
    ///
    /// If the stored row is behind, the events that it lacks are read from `engine`'s log and
    /// folded in memory. Nothing is written or sent, and nothing is waited for, so read access is enough.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get), and [`Unfoldable`](ErrorKind::Unfoldable) if an event up to
    /// `position` fails or is missing. [`InvalidArgument`](ErrorKind::InvalidArgument) if the stream
    /// ends before `position`.
    pub async fn get_at_least(
        &self,
        key: &str,
        position: &Position,
        engine: &Engine,
    ) -> Result<Option<Stored<R>>, Error> {
        let pass = Follower::new(engine).pass(self.definition.consumer());
        let fold = Fold::new(&pass, &self.definition);
        stored(fold.row_at(key, position).await?)
    }

    /// Every row, in no stated order, by scanning the table in this many `segments` at once. It holds
    /// a page for each. The scan reads and pays for the other projections' items too.
    ///
    /// A row that no longer decodes is an [`InvalidItem`](ErrorKind::InvalidItem) error, and the
    /// list goes on. Any other error ends its segment. See also [`is_adopted`](Self::is_adopted).
    pub fn all(&self, segments: NonZeroU8) -> BoxStream<'_, Result<Stored<R>, Error>>
    where
        R: Send,
    {
        let total = u32::from(segments.get());
        let segments = (0..total).flat_map(|index| Segment::new(index, total));
        let pages = stream::select_all(segments.map(|segment| self.pages(segment)));
        let read = |item: Item| {
            let (key, location) = row::identify(&self.definition, &item)?;
            stored(Row::decode(&self.definition, key, location, Some(item))).transpose()
        };
        let rows = pages.flat_map(move |page| {
            stream::iter(match page {
                Ok(items) => items.into_iter().filter_map(read).collect(),
                Err(error) => vec![Err(error)],
            })
        });
        rows.boxed()
    }

    /// Whether the rows lie where another program had them. Those that the engine has not written
    /// yet do not say whose they are, so [`all`](Self::all) lacks them.
    pub fn is_adopted(&self) -> bool {
        self.definition.adoption.is_some()
    }

    fn pages(&self, segment: Segment) -> BoxStream<'_, Result<Vec<Item>, Error>> {
        let first = Scan {
            table: self
                .definition
                .adoption
                .as_ref()
                .and_then(|it| it.table.clone()),
            ..Scan::new(ITEMS_PER_PAGE)
        };
        let page = move |scan: Option<Scan>| async move {
            let Some(scan) = scan else { return Ok(None) };
            let request = || self.views.scan_segment(scan.clone(), segment);
            let page = Settings::default().conflicts.persist(request).await?;
            let next = page.cursor.map(|cursor| Scan {
                cursor: Some(cursor),
                ..scan
            });
            Ok(Some((page.items, next)))
        };
        stream::try_unfold(Some(first), page).boxed()
    }

    /// Reads a page of an index, which may lag behind the rows.
    ///
    /// # Errors
    ///
    /// If the projection has no such index, the cursor is not from this query, the store cannot be
    /// read, or a row no longer decodes.
    pub async fn query(&self, query: IndexQuery) -> Result<RowPage<R>, Error> {
        let request = request(&self.definition, query)?;
        if matches!(&request.range, Range::Between(low, high) if low > high) {
            return Ok(RowPage {
                rows: Vec::new(),
                cursor: None,
            });
        }
        let page = Settings::default()
            .conflicts
            .persist(|| self.views.query(request.clone()))
            .await?;
        let read = |item: Item| {
            let key = Fields(&item).required_text(row::KEY)?;
            let location = row::locate(&self.definition, &key)
                .map_err(|reason| Error::new(ErrorKind::InvalidItem, reason))?;
            stored(Row::decode(&self.definition, key, location, Some(item)))
        };
        let rows = page
            .items
            .into_iter()
            .map(read)
            .filter_map(Result::transpose)
            .collect::<Result<_, _>>()?;
        let cursor = page
            .cursor
            .map(|cursor| serde_json::to_vec(&cursor))
            .transpose();
        let cursor = cursor.map_err(|error| {
            Error::new(ErrorKind::InvalidItem, "writing the cursor").caused_by(error)
        })?;
        Ok(RowPage {
            rows,
            cursor: cursor.map(|json| URL_SAFE_NO_PAD.encode(json)),
        })
    }
}

fn request(definition: &Definition, query: IndexQuery) -> Result<Query, Error> {
    let index = definition
        .indexes
        .iter()
        .find(|index| index.name == query.index)
        .ok_or_else(|| {
            let names: Vec<_> = definition.indexes.iter().map(|index| &index.name).collect();
            Error::invalid(format!(
                "{} has no index {:?}; it has {names:?}",
                definition.consumer(),
                query.index
            ))
        })?;
    let (name, partition, sort) = index.slot.names();
    let value = keys::index_partition(
        &definition.name,
        definition.version,
        &index.name,
        &query.partition,
    );
    let decode = |cursor: String| {
        let item = URL_SAFE_NO_PAD
            .decode(cursor)
            .ok()
            .and_then(|json| serde_json::from_slice::<Item>(&json).ok());
        item.filter(|item| {
            Fields(item)
                .text(partition)
                .is_ok_and(|text| text == Some(&value))
        })
        .ok_or_else(|| Error::invalid("the cursor is not from this query"))
    };
    Ok(Query {
        table: definition
            .adoption
            .as_ref()
            .and_then(|adoption| adoption.table.clone()),
        index: Some(name.into()),
        range: query.range,
        descending: query.descending,
        limit: query.limit,
        cursor: query.cursor.map(decode).transpose()?,
        ..Query::new(partition, &value, sort)
    })
}

fn stored<R: Clone + 'static>(row: Row) -> Result<Option<Stored<R>>, Error> {
    let Row {
        key,
        value,
        revision,
        created,
        changed,
        ..
    } = row;
    let value = value.map_err(|reason| Error::new(ErrorKind::InvalidItem, reason))?;
    Ok(value.map(|value| Stored {
        key,
        row: typed::<R>(&value).clone(),
        revision: revision.unwrap_or(0),
        created,
        changed,
    }))
}
