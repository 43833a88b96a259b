//! Finding out which versions have run in a table that has no catalog yet.

use std::collections::BTreeMap;

use super::build::Declared;
use crate::format::catalog::{Catalog, Found};
use crate::format::row::{self, Row};
use crate::format::{Fields, keys};
use crate::store::{Item, Scan};
use crate::{Engine, Error};

/// A scan goes by the hash of the keys, so its first pages are a fair sample of a large table. They
/// show every version that has a thousandth of its items, or so.
pub(super) const PAGES_FOR_AN_ENGINE: usize = 5;
pub(super) const PAGES_FOR_A_COMMAND: usize = 50;
const ITEMS_PER_PAGE: usize = 1_000;

impl Engine {
    pub(super) async fn find_versions(
        &self,
        catalog: &mut Catalog,
        pages: usize,
    ) -> Result<(), Error> {
        let found = self.scan_for_versions(pages).await;
        catalog.unscanned = found.as_ref().is_err_and(Error::is_denied);
        catalog.found = match found {
            Err(error) if error.is_denied() => {
                tracing::warn!(%error, "this build's versions are taken to be the ones that have run");
                let presumed = |it: &Declared| Found {
                    name: it.name.clone(),
                    version: it.version,
                    ..Found::default()
                };
                self.catalog.build.versions.iter().map(presumed).collect()
            }
            found => found?,
        };
        let listed: Vec<_> = catalog
            .applications
            .iter()
            .flat_map(|it| &it.versions)
            .collect();
        catalog
            .found
            .retain(|found| listed.iter().all(|it| it.name != found.name));
        Ok(())
    }

    async fn scan_for_versions(&self, pages: usize) -> Result<Vec<Found>, Error> {
        let mut found = BTreeMap::new();
        for table in std::iter::once(None).chain(self.outbox_table.clone().map(Some)) {
            let mut scan = Some(Scan {
                table,
                ..Scan::new(ITEMS_PER_PAGE)
            });
            for _ in 0..pages {
                let items = self.scan_page(&mut scan).await?.into_iter().flatten();
                items.for_each(|item| self.take_note(item, &mut found));
            }
        }
        Ok(found.into_values().collect())
    }

    fn take_note(&self, item: Item, all: &mut BTreeMap<(String, u32), Found>) {
        let text = |name| Fields(&item).text(name).ok().flatten();
        let Some((name, version)) = text(keys::PARTITION).and_then(keys::version_of) else {
            return;
        };
        let new = || Found {
            name: name.clone(),
            version,
            ..Found::default()
        };
        let found = all.entry((name.clone(), version)).or_insert_with(new);
        let kind = text(keys::SORT).unwrap_or_default();
        found.has_checkpoints |= kind == "checkpoint";
        found.has_effects |= kind == "outbox";
        if kind != "row" {
            return;
        }
        found.has_rows = true;
        found.newest = found.newest.max(row::changed(&item));
        let mut definitions = self.application().projections.iter().map(|(_, it)| it);
        if let Some(definition) = definitions
            .find(|it| it.name == name && it.version == version && !it.indexes.is_empty())
            && let Some((key, location)) = row::identify(definition, &item)
        {
            found.lacks_keys |= !Row::audited(definition, key, location, Some(item))
                .audit
                .stale
                .is_empty();
        }
    }
}
