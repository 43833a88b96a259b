//! From a command to a row and an effect, through the real functions on embedded AWS services.

use app::account::{Account, Command};
use app::balances::balances;
use foldstream_local::Stack;
use foldstream_log::Repository;
use foldstream_projection::Rows;

#[tokio::test]
async fn commands_lead_to_a_row_and_an_effect() -> Result<(), Box<dyn std::error::Error>> {
    let mut stack = Stack::start(app::application()).await?;
    let accounts = Repository::<Account>::new(stack.engine().log().clone());
    for command in [
        Command::Open {
            owner: "ada".into(),
        },
        Command::Deposit { cents: 5000 },
        Command::Withdraw { cents: 4500 },
    ] {
        accounts.execute("account-1", &command).await?;
    }
    stack.run_until_quiet().await?;

    let rows = Rows::new(balances(), stack.engine().views().clone());
    let balance = rows.get("account-1").await?.ok_or("there is no row")?;
    assert_eq!(balance.row.cents, 500);
    let (_, effect) = &stack.effects()[0];
    assert_eq!(effect.json()["kind"], "warn-low-balance");
    Ok(())
}
