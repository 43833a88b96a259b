//! Which projections are mirrored, and what their views are called.

use super::Place;
use crate::definition::Definition;
use crate::{Application, Consumer, Error, ErrorKind};

/// PostgreSQL cuts a longer name short, and two views could then meet.
const MAX_NAME_BYTES: usize = 63;

/// The SQL view of one version of a projection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    /// Lower-case ASCII letters, digits and underscores.
    pub name: String,
    /// The projection's name, which has only ASCII letters, digits and `-_.`.
    pub projection: String,
    /// Its version.
    pub version: u32,
}

impl View {
    /// The version that it shows.
    pub fn consumer(&self) -> Consumer {
        Consumer::Projection {
            name: self.projection.clone(),
            version: self.version,
        }
    }

    /// Whether the row at `place` is of its version.
    pub fn shows(&self, place: &Place) -> bool {
        self.version == place.version && self.projection == place.projection
    }

    fn of(definition: &Definition, stem: Option<&str>) -> Result<Self, String> {
        let plain = definition
            .name
            .to_ascii_lowercase()
            .replace(['-', '.'], "_");
        let name = format!("{}_v{}", stem.unwrap_or(&plain), definition.version);
        let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        if definition.expiry.is_some() {
            Err("its tombstones expire, and its revisions would then start again".into())
        } else if definition.adoption.is_some() {
            Err("its rows are adopted, and the mirror knows only the engine's own layout".into())
        } else if name.len() > MAX_NAME_BYTES || !name.bytes().all(is_plain) {
            Err(format!(
                "{name:?} cannot name a view, which takes up to {MAX_NAME_BYTES} lower-case letters, digits and underscores; give `mirror_as` another"
            ))
        } else {
            Ok(Self {
                name,
                projection: definition.name.clone(),
                version: definition.version,
            })
        }
    }
}

impl Application {
    /// Has the `mirror` function copy a projection's rows to PostgreSQL: those of every version for
    /// `NAME`, or of one for `NAME@VERSION`. Version 1 of `open-orders` is the view `open_orders_v1`.
    ///
    /// ```
    /// # use foldstream_log::DomainEvent;
    /// # use foldstream_projection::declare::*;
    /// # #[derive(Clone, serde::Serialize, serde::Deserialize)]
    /// # enum AccountEvent { Deposited { cents: i64 } }
    /// # impl DomainEvent for AccountEvent { const ENTITY_TYPE: &'static str = "account"; }
    /// # #[derive(Clone, serde::Serialize, serde::Deserialize)]
    /// # struct Balance { cents: i64 }
    /// # let balances = || Projection::new("balances", 1).source(Source::new(|_, AccountEvent::Deposited { cents }: &_, _| Ok(Change::put(Balance { cents: *cents }))));
    /// Application::new().projector(balances()).mirror("balances").validate()?;
    /// # Ok::<(), foldstream_projection::Error>(())
    /// ```
    pub fn mirror(mut self, projection: impl Into<String>) -> Self {
        self.mirrored.push((projection.into(), None));
        self
    }

    /// As [`mirror`](Self::mirror), with views that are called `STEM_v1` and so on.
    pub fn mirror_as(mut self, projection: impl Into<String>, stem: impl Into<String>) -> Self {
        self.mirrored.push((projection.into(), Some(stem.into())));
        self
    }

    /// The view of each mirrored version. Not part of the stable API.
    #[doc(hidden)]
    pub fn mirrored_views(&self) -> Result<Vec<View>, Error> {
        let mut views: Vec<View> = Vec::new();
        for (chosen, stem) in &self.mirrored {
            let refuse = |what: &str, why: String| {
                let message = format!("{what} cannot be mirrored: {why}");
                Error::new(ErrorKind::InvalidApplication, message)
            };
            let definitions = self.projections.iter().map(|(_, it)| it);
            let named =
                definitions.filter(|it| it.name == *chosen || it.consumer().to_string() == *chosen);
            let named = Vec::from_iter(named);
            if named.is_empty() {
                return Err(refuse(
                    &format!("{chosen:?}"),
                    "the application has no such projection".into(),
                ));
            }
            for definition in named {
                let what = definition.consumer().to_string();
                let view =
                    View::of(definition, stem.as_deref()).map_err(|why| refuse(&what, why))?;
                match views.iter().find(|it| it.name == view.name) {
                    None => views.push(view),
                    Some(same) if *same == view => {}
                    Some(other) => {
                        let why = format!(
                            "{} has the view {} already; choose another name with `mirror_as`",
                            other.consumer(),
                            view.name
                        );
                        return Err(refuse(&what, why));
                    }
                }
            }
        }
        Ok(views)
    }
}
