//! From a command to a row, an effect and a timer, through the real functions on embedded AWS services.

use foldstream::local::Stack;

#[test]
fn the_application_is_valid() {
    app::application().validate().unwrap();
}

#[tokio::test]
async fn commands_lead_to_a_row_an_effect_and_a_fee() -> Result<(), Box<dyn std::error::Error>> {
    let mut stack = Stack::start(app::application()).await?;
    for (key, command) in [
        ("first", r#"{"open":{"owner":"ada"}}"#),
        ("second", r#"{"deposit":{"cents":5000}}"#),
        ("third", r#"{"withdraw":{"cents":4500}}"#),
    ] {
        let (status, answer) = stack.post("/commands/account/a-1", key, command).await?;
        assert_eq!(status, 200, "{answer}");
    }
    // No function has run yet, and a reader that names its last position still sees its writes.
    let (_, balance) = stack.get("/rows/balances/a-1?after=a-1:3").await?;
    assert_eq!(balance["cents"], 500);

    stack.run_until_quiet().await?;
    let (_, effect) = &stack.effects()[0];
    assert_eq!(effect.json()["kind"], "warn-low-balance");

    stack.advance_clock(app::fees::YEAR.unsigned_abs());
    stack.run_until_quiet().await?;
    let (_, balance) = stack.get("/rows/balances/a-1").await?;
    assert_eq!(balance["cents"], 400);
    Ok(())
}
