//! DynamoDB holds every item of a transaction, even one that is only checked, until it commits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::Value;

use crate::reply::Reply;
use crate::request::{list, members, short_name};
use crate::{Fault, Request};

/// A table's name, and the JSON of an item's key.
type Place = (String, String);

#[derive(Default)]
pub(crate) struct Contention {
    /// For how long a transaction holds its items. Zero, and nothing contends.
    pub hold: Duration,
    /// The names of each table's key attributes.
    pub keys: BTreeMap<String, Vec<String>>,
    held: BTreeSet<Place>,
    running: BTreeSet<String>,
}

/// What a transaction holds.
pub(crate) struct Holding {
    places: Vec<Place>,
    token: Option<String>,
}

pub(crate) fn is_write(request: &Request) -> bool {
    matches!(
        &*request.operation,
        "TransactWriteItems" | "PutItem" | "UpdateItem" | "DeleteItem"
    )
}

impl Contention {
    /// Takes a transaction's items, or gives the reply to a write that meets some which are held.
    pub fn begin(&mut self, request: &Request) -> Result<Option<Holding>, Reply> {
        let refuse = |fault: Fault| fault.instead(request).map_or(Ok(None), Err);
        if request.operation != "TransactWriteItems" {
            return match self.held.contains(&self.place(&request.body)) {
                true => refuse(Fault::Conflict),
                false => Ok(None),
            };
        }
        let token = request.body["ClientRequestToken"]
            .as_str()
            .map(str::to_owned);
        if token.as_ref().is_some_and(|it| self.running.contains(it)) {
            return refuse(Fault::Error("TransactionInProgressException"));
        }
        let actions = list(&request.body["TransactItems"])
            .iter()
            .flat_map(members);
        let places: Vec<_> = actions.map(|(_, write)| self.place(write)).collect();
        if places.iter().any(|it| self.held.contains(it)) {
            let reason = |it| {
                if self.held.contains(it) {
                    "TransactionConflict"
                } else {
                    "None"
                }
            };
            return refuse(Fault::Cancel(places.iter().map(reason).collect()));
        }
        self.held.extend(places.clone());
        self.running.extend(token.clone());
        Ok(Some(Holding { places, token }))
    }

    pub fn end(&mut self, holding: Holding) {
        for place in &holding.places {
            self.held.remove(place);
        }
        self.running.retain(|it| Some(it) != holding.token.as_ref());
    }

    fn place(&self, write: &Value) -> Place {
        let table = short_name(write["TableName"].as_str().unwrap_or_default());
        let item = write.get("Key").unwrap_or(&write["Item"]);
        let names = self.keys.get(table).into_iter().flatten();
        (
            table.to_owned(),
            names.map(|name| item[name].to_string()).collect(),
        )
    }
}
