//! The write side: what can happen to an account, and which commands it allows.

use foldstream_log::{Aggregate, DomainEvent};
use serde::{Deserialize, Serialize};

/// Each variant's serde name is an event type, and its fields are the payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AccountEvent {
    #[serde(rename = "account:opened")]
    Opened { owner: String },
    #[serde(rename = "account:deposited")]
    Deposited { cents: u32 },
    #[serde(rename = "account:withdrawn")]
    Withdrawn { cents: u32 },
}

impl DomainEvent for AccountEvent {
    const ENTITY_TYPE: &'static str = "account";
}

pub enum Command {
    Open { owner: String },
    Deposit { cents: u32 },
    Withdraw { cents: u32 },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("the account is open already")]
    AlreadyOpen,
    #[error("the account is not open")]
    NotOpen,
    #[error("the account does not hold that much")]
    NotCovered,
}

/// Only what the rules need. Projections keep what readers need.
#[derive(Default, Serialize, Deserialize)]
pub struct Account {
    open: bool,
    cents: i64,
}

impl Aggregate for Account {
    type Event = AccountEvent;
    type Command = Command;
    type Rejection = Rejection;

    fn decide(&self, command: &Command) -> Result<Vec<AccountEvent>, Rejection> {
        let event = match *command {
            Command::Open { .. } if self.open => return Err(Rejection::AlreadyOpen),
            Command::Open { ref owner } => AccountEvent::Opened {
                owner: owner.clone(),
            },
            _ if !self.open => return Err(Rejection::NotOpen),
            Command::Deposit { cents } => AccountEvent::Deposited { cents },
            Command::Withdraw { cents } if i64::from(cents) > self.cents => {
                return Err(Rejection::NotCovered);
            }
            Command::Withdraw { cents } => AccountEvent::Withdrawn { cents },
        };
        Ok(vec![event])
    }

    fn evolve(&mut self, event: &AccountEvent) {
        match *event {
            AccountEvent::Opened { .. } => self.open = true,
            AccountEvent::Deposited { cents } => self.cents += i64::from(cents),
            AccountEvent::Withdrawn { cents } => self.cents -= i64::from(cents),
        }
    }
}

#[cfg(test)]
mod tests {
    use foldstream_projection::testing::Given;

    use super::*;

    #[test]
    fn no_more_can_be_withdrawn_than_was_deposited() {
        let account = Given::<Account>::events(&[
            AccountEvent::Opened {
                owner: "ada".into(),
            },
            AccountEvent::Deposited { cents: 100 },
        ]);
        account
            .when(&Command::Withdraw { cents: 100 })
            .then(&[AccountEvent::Withdrawn { cents: 100 }]);
        account
            .when(&Command::Withdraw { cents: 101 })
            .then_rejected(&Rejection::NotCovered);
    }
}
