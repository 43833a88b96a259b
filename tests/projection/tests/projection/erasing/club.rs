//! A club whose members give their names, and every place that a name then reaches.

use foldstream_log::{Aggregate, DomainEvent, Event, SnapshotPolicy};
use foldstream_projection::{
    Application, Change, EffectWindow, IndexKey, Placement, Projection, Slot, Source,
};
use serde::{Deserialize, Serialize};

use crate::world::World;

pub const NAME: &str = "Ada Lovelace";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Member {
    #[serde(rename = "member:named")]
    Named { name: String, team: String },
    #[serde(rename = "member:visited")]
    Visited,
}

impl DomainEvent for Member {
    const ENTITY_TYPE: &'static str = "member";
}

pub fn named(name: &str) -> Member {
    Member::Named {
        name: name.into(),
        team: "red".into(),
    }
}

pub fn redact(event: Member) -> Option<Member> {
    match event {
        Member::Named { team, .. } => Some(Member::Named {
            name: String::new(),
            team,
        }),
        Member::Visited => None,
    }
}

/// A row and an aggregate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub name: String,
    pub visits: i64,
}

impl Aggregate for Card {
    type Event = Member;
    type Command = Member;
    type Rejection = &'static str;

    fn decide(&self, event: &Member) -> Result<Vec<Member>, &'static str> {
        Ok(vec![event.clone()])
    }

    fn evolve(&mut self, event: &Member) {
        match event {
            Member::Named { name, .. } => self.name.clone_from(name),
            Member::Visited => self.visits += 1,
        }
    }

    fn redacted(self) -> Option<Self> {
        Some(Self {
            name: String::new(),
            ..self
        })
    }
}

/// A row for each member, with their name in an index key and in an effect for every event.
pub fn cards(name: &str) -> Projection<Card> {
    let source = Source::new(|row: Option<Card>, event: &Member, _| {
        let mut card = row.unwrap_or_default();
        card.evolve(event);
        Ok(Change::put(card.clone()).effect(&card))
    });
    let by_name = |card: &Card| Some(IndexKey::new(&card.name, ""));
    Projection::new(name, 1)
        .source(source)
        .index("by-name", Slot::First, by_name)
        .effects("out", EffectWindow::ALL)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Team {
    pub members: std::collections::BTreeMap<String, String>,
}

/// A row for each team, with what `shown` makes of each member's name.
pub fn teams(name: &str, placement: Placement, shown: fn(&str) -> String) -> Projection<Team> {
    let rows = |event: &Member, _: &Event| match event {
        Member::Named { team, .. } => vec![team.clone()],
        Member::Visited => Vec::new(),
    };
    let source = Source::keyed(rows, move |_, row: Option<Team>, event, cause| {
        let mut team = row.unwrap_or_default();
        if let Member::Named { name, .. } = event {
            team.members
                .insert(cause.entity_id.to_string(), shown(name));
        }
        Ok(Change::put(team))
    });
    Projection::new(name, 1).placement(placement).source(source)
}

/// With the redaction, and nothing else.
pub fn bare(world: &World) -> Application {
    world.application().redact(redact)
}

pub fn club(world: &World) -> Application {
    bare(world)
        .projector(cards("cards"))
        .projector(teams("teams", Placement::InRow, str::to_owned))
        .projector(teams("sizes", Placement::PerStream, |_| "a member".into()))
        .aggregate::<Card>(|it| it.with_snapshots(SnapshotPolicy::Every(2)))
}
