//! Writing rows.
//!
//! An image with a higher revision is believed. Any other is mostly a repeat, but it may also be
//! news: revisions start again when a version is dropped and comes back, and go back with a
//! restore. The views table decides those, and is read while the copy's row is locked.

use std::collections::{BTreeMap, HashSet};

use foldstream_log::sql::{Row, Session, Type, column};
use foldstream_projection::mirror::{Image, Place};

use super::{MirrorCopy, ROWS, failed};
use crate::Error;

/// The images, as a table with the columns of `foldstream_rows`.
pub(super) const OFFERED: &str = "unnest($1, $2, $3, $4, $5, $6::jsonb[], $7)
    AS offered (item, projection, version, key, revision, data, fault)";

/// Why each row that was refused is not in its view.
pub(super) type Faults = BTreeMap<Place, String>;

/// Why a transaction wrote nothing.
enum Stop {
    /// The database will not take a value. This is the SQLSTATE.
    Values(String),
    Outage(Error),
}

impl From<foldstream_log::Error> for Stop {
    fn from(error: foldstream_log::Error) -> Self {
        Self::Outage(failed(error))
    }
}

/// Runs a statement over [`OFFERED`].
pub(super) async fn with_images(
    session: &Session<'_>,
    sql: &str,
    images: &[Image],
) -> Result<Result<Vec<Row>, String>, foldstream_log::Error> {
    fn each<'a, T>(images: &'a [Image], field: fn(&'a Image) -> T) -> Vec<T> {
        images.iter().map(field).collect()
    }
    let items = each(images, |it| it.place.partition.as_bytes());
    let projections = each(images, |it| &it.place.projection);
    let versions = each(images, |it| i64::from(it.place.version));
    let (keys, revisions) = (each(images, |it| &it.key), each(images, |it| it.revision));
    let (data, faults) = (each(images, |it| &it.data), each(images, |it| &it.fault));
    let params = [
        (&items as _, Type::BYTEA_ARRAY),
        (&projections as _, Type::TEXT_ARRAY),
        (&versions as _, Type::INT8_ARRAY),
        (&keys as _, Type::TEXT_ARRAY),
        (&revisions as _, Type::INT8_ARRAY),
        (&data as _, Type::TEXT_ARRAY),
        (&faults as _, Type::TEXT_ARRAY),
    ];
    session.try_values(sql, &params).await
}

/// It locks every row that it meets, also those for which `condition` fails.
async fn upsert(
    session: &Session<'_>,
    images: &[Image],
    condition: &str,
) -> Result<Vec<Row>, Stop> {
    let sql = format!(
        "INSERT INTO {ROWS} AS stored (item, projection, version, key, revision, data, fault)
         SELECT * FROM {OFFERED} ON CONFLICT (item) DO UPDATE
         SET key = excluded.key, revision = excluded.revision, data = excluded.data, fault = excluded.fault
         WHERE {condition} RETURNING item"
    );
    with_images(session, &sql, images)
        .await?
        .map_err(Stop::Values)
}

impl MirrorCopy {
    /// Brings these rows up to date, if their versions have views. `images` are distinct and in order.
    pub(super) async fn offer(&self, images: &[Image]) -> Result<Faults, Error> {
        let mut faults = Faults::new();
        let mut parts = Vec::from_iter((!images.is_empty()).then_some(images));
        while let Some(part) = parts.pop() {
            match (self.write(part, None).await, part) {
                (Ok(found), _) => faults.extend(found),
                (Err(Stop::Outage(error)), _) => return Err(error),
                (Err(Stop::Values(_)), [image]) => {
                    faults.extend(self.write_alone(&image.place).await?)
                }
                (Err(Stop::Values(_)), _) => {
                    parts.extend(<[_; 2]>::from(part.split_at(part.len() / 2)))
                }
            }
        }
        Ok(faults)
    }

    /// For a row that a constraint or an index of the user's has refused, perhaps in an old state.
    async fn write_alone(&self, place: &Place) -> Result<Faults, Error> {
        let refusal = |code| format!("the database refuses its values (SQLSTATE {code})");
        let unknown = [Image::absent(place.clone())];
        let written = match self.write(&unknown, None).await {
            Err(Stop::Values(code)) => self.write(&unknown, Some(&refusal(code))).await,
            written => written,
        };
        match written {
            Ok(faults) => Ok(faults),
            Err(Stop::Outage(error)) => Err(error),
            // Not even its fault can be stored. Its older state must still go.
            Err(Stop::Values(code)) => {
                let (sql, item) = (
                    format!("DELETE FROM {ROWS} WHERE item = $1"),
                    place.partition.as_bytes(),
                );
                self.database
                    .query(&sql, &[(&item, Type::BYTEA)])
                    .await
                    .map_err(failed)?;
                Ok([(
                    place.clone(),
                    format!("row {}: {}", place.label(), refusal(code)),
                )]
                .into())
            }
        }
    }

    async fn write(&self, images: &[Image], refusal: Option<&str>) -> Result<Faults, Stop> {
        let session = self.database.begin(ROWS).await?;
        // The locks keep a version from being dropped under its new rows.
        let sql = "SELECT projection, version FROM foldstream_views ORDER BY name FOR KEY SHARE";
        let versions = session.query(sql, &[]).await?;
        let versions = versions
            .iter()
            .map(|it| Ok::<_, Stop>((column(it, 0)?, column(it, 1)?)));
        let versions = versions.collect::<Result<HashSet<(&str, i64)>, _>>()?;
        let has_view =
            |it: &&Image| versions.contains(&(&*it.place.projection, it.place.version.into()));
        let images = Vec::from_iter(images.iter().filter(has_view).cloned());

        let written = upsert(&session, &images, "stored.revision < excluded.revision").await?;
        let written = written.iter().map(|it| column(it, 0));
        let written = written.collect::<Result<HashSet<&[u8]>, _>>()?;
        let is_believed =
            |it: &Image| it.revision.is_some() && written.contains(it.place.partition.as_bytes());
        let (believed, doubted): (Vec<_>, Vec<_>) = images.into_iter().partition(is_believed);

        let fault = |it: Image| Some((it.place, it.fault?));
        let mut faults = Faults::from_iter(believed.into_iter().filter_map(fault));
        let doubted = Vec::from_iter(doubted.into_iter().map(|it| it.place));
        let mut left = &doubted[..];
        while !left.is_empty() {
            let current = self.source.first_few(left).await;
            let mut current = current.map_err(|it| Stop::Outage(failed(it)))?;
            if let Some(why) = refusal {
                current = current
                    .into_iter()
                    .map(|it| Image {
                        key: None,
                        ..it.refused(why)
                    })
                    .collect();
            }
            let differs = "(stored.key, stored.revision, stored.data, stored.fault)
                IS DISTINCT FROM (excluded.key, excluded.revision, excluded.data, excluded.fault)";
            upsert(&session, &current, differs).await?;
            left = &left[current.len()..];
            faults.extend(current.into_iter().filter_map(fault));
        }
        Ok(session.end(Ok(faults)).await?)
    }
}
