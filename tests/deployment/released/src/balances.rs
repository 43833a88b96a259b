//! The read side: a row for each account, and a warning when one runs low.

use foldstream_log::Event;
use foldstream_projection::{BoxError, Change, EffectWindow, Projection, Source};
use serde::{Deserialize, Serialize};

use crate::EFFECTS;
use crate::account::AccountEvent;

const LOW_CENTS: i64 = 1000;

/// A row. Its fields are ordinary DynamoDB attributes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Balance {
    pub owner: String,
    pub cents: i64,
}

/// The body of a message on the effects queue.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Effect {
    WarnLowBalance { account: String },
}

pub fn balances() -> Projection<Balance> {
    Projection::new("balances", 1)
        .source(Source::new(evolve))
        .effects(EFFECTS, EffectWindow::ALL)
}

/// Each of an account's events takes effect once and in order, however it is delivered.
fn evolve(
    row: Option<Balance>,
    event: &AccountEvent,
    cause: &Event,
) -> Result<Change<Balance>, BoxError> {
    Ok(match (row, event) {
        (None, AccountEvent::Opened { owner }) => Change::put(Balance {
            owner: owner.clone(),
            cents: 0,
        }),
        (None, _) => Change::reject("the account is not open"),
        (Some(_), AccountEvent::Opened { .. }) => Change::reject("the account is open already"),
        (Some(mut row), AccountEvent::Deposited { cents }) => {
            row.cents += i64::from(*cents);
            Change::put(row)
        }
        (Some(mut row), AccountEvent::Withdrawn { cents }) => {
            row.cents -= i64::from(*cents);
            if row.cents < LOW_CENTS {
                let account = cause.entity_id.to_string();
                Change::put(row).effect(&Effect::WarnLowBalance { account })
            } else {
                Change::put(row)
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use foldstream_projection::testing::{Events, Scenario};

    use super::*;
    use crate::account::AccountEvent::{Deposited, Opened, Withdrawn};

    fn funded() -> Scenario<Balance> {
        let events = [
            Opened {
                owner: "ada".into(),
            },
            Deposited { cents: 5000 },
        ];
        Scenario::new(balances()).given(Events::of("a-1", &events))
    }

    #[test]
    fn a_withdrawal_that_leaves_little_causes_a_warning() {
        let (owner, account) = ("ada".into(), "a-1".into());
        funded()
            .when(Events::of("a-1", &[Withdrawn { cents: 4500 }]))
            .then_row("a-1", &Balance { owner, cents: 500 })
            .then_effects(&[Effect::WarnLowBalance { account }]);
    }

    #[test]
    fn late_and_repeated_deliveries_change_nothing() {
        let later = [Withdrawn { cents: 4500 }, Deposited { cents: 700 }];
        let scenario = funded().given(Events::of("a-1", &later));
        scenario.check_delivery().unwrap();
    }
}
