//! `check_change`, as an application's own test would call it.

use foldstream_projection::Placement::InRow;
use foldstream_projection::testing::{Events, check_change};
use foldstream_projection::{
    Change, Destination, EffectWindow, IndexKey, Projection, Slot, Source,
};

use super::builds::*;
use super::*;
use crate::world::at;

fn bank(projections: impl IntoIterator<Item = Projection<Balance>>) -> Application {
    let application = Application::new().destination("out", Destination::queue("URL"));
    projections
        .into_iter()
        .fold(application, Application::projector)
}

fn check(new: Application, before: Account) -> Result<(), String> {
    let later = || {
        Events::of(
            "a",
            &[
                Account::Charged { cents: 30 },
                Account::Deposited { cents: 5 },
            ],
        )
    };
    let before = Events::of("a", &[before]).at(at("2030-01-01T00:00:00Z"));
    let after = later().and(later().at(at("2030-01-02T00:00:00Z")));
    check_change(&bank([folding(deposits(), InRow)]), &new, before, after)
        .map_err(|it| it.to_string())
}

const DEPOSIT: Account = Account::Deposited { cents: 100 };

#[test]
fn sound_changes_pass() {
    let cut_over = at("2030-01-01T12:00:00Z");
    for new in [
        bank([folding(deposits(), InRow)]),
        bank([folding(deposits_and_charges(), InRow)]),
        bank([
            folding(deposits(), InRow).index("all", Slot::First, |_| Some(IndexKey::new("a", "b")))
        ]),
        bank([
            balances(1, EffectWindow::until(cut_over)),
            balances(2, EffectWindow::since(cut_over)),
        ]),
    ] {
        assert_eq!(check(new, DEPOSIT), Ok(()));
    }
}

#[test]
fn unsound_changes_fail_with_their_cause() {
    let folding_with = |change: fn(Balance, i64) -> Change<Balance>| {
        let evolve = move |row: Option<Balance>, Early::Deposited { cents }: &Early, _: &_| {
            Ok(change(row.unwrap_or_default(), *cents))
        };
        bank([folding(Source::new(evolve), InRow)])
    };
    for (new, before, cause) in [
        (
            bank([balances(2, EffectWindow::ALL)]),
            DEPOSIT,
            "they would go again",
        ),
        (
            bank([folding(deposits_and_charges(), InRow)]),
            Account::Charged { cents: 1 },
            "passed over",
        ),
        (
            folding_with(|row, cents| {
                Change::put(Balance {
                    cents: row.cents + 2 * cents,
                })
            }),
            DEPOSIT,
            "is not what the new build folds",
        ),
        (
            bank([folding(
                Source::new(|_, _: &Early, _| Err("a bug".into())),
                InRow,
            )]),
            DEPOSIT,
            "a bug",
        ),
    ] {
        let error = check(new, before).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
