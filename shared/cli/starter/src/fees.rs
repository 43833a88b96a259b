//! A timer and a process: an account pays a fee for each year in which nothing has happened to it.

use foldstream::prelude::*;
use serde::{Deserialize, Serialize};

use crate::account::{Account, AccountEvent, Command};

/// The name of the process, as a destination.
pub const CHARGE_FEE: &str = "charge-fee";
pub const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub account: String,
    pub last: Timestamp,
}

/// The timer is a function of the row, so any event moves it, and nothing needs cancelling.
pub fn activity() -> Projection<Activity> {
    let source = Source::new(|_, _: &AccountEvent, cause: &Event| {
        let (account, last) = (
            cause.entity_id.to_string(),
            cause.time().ok_or("it has no time")?,
        );
        Ok(Change::put(Activity { account, last }))
    });
    Projection::new("activity", 1)
        .source(source)
        .effects(CHARGE_FEE, EffectWindow::ALL)
        .timer("idle", CHARGE_FEE, |row: &Activity| {
            [Timer::new(row.last + YEAR, &row.account)]
        })
}

/// Each effect becomes a command, exactly once. The account may still reject it.
pub fn charge_fee() -> Destination {
    Destination::command::<Account, _>(|account: String| {
        (account, Command::Withdraw { cents: 100 })
    })
}

#[cfg(test)]
mod tests {
    use foldstream::testing::{Events, Scenario};

    use super::*;

    #[test]
    fn the_fee_is_due_a_year_after_the_last_event() {
        let (first, last) = (Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH + YEAR / 2);
        let deposit = |time| Events::of("a-1", &[AccountEvent::Deposited { cents: 500 }]).at(time);
        let scenario = Scenario::new(activity()).given(deposit(first).and(deposit(last)));
        scenario.when_time_is(first + YEAR).then_no_effects();
        scenario.when_time_is(last + YEAR).then_effects(&["a-1"]);
    }
}
