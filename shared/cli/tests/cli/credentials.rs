//! The ways in which a person's credentials arrive.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::backfill::undelivered;
use crate::run;

/// Reads a stream with nothing but this profile to go by.
async fn read_with(profile: &str, folder: &Path) {
    let (_stack, mut variables) = undelivered().await;
    variables.retain(|name, _| !name.contains("ACCESS_KEY"));
    fs::write(folder.join("config"), format!("[default]\n{profile}\n")).unwrap();
    for (name, value) in [
        ("AWS_CONFIG_FILE", &*folder.join("config")),
        ("AWS_LOGIN_CACHE_DIRECTORY", folder),
    ] {
        variables.insert(name.into(), value.display().to_string());
    }
    variables.insert("PATH".into(), std::env::var("PATH").unwrap());
    assert_eq!(
        run(&variables, &["read", "order-1"], "").json_lines().len(),
        4
    );
}

#[cfg(unix)]
#[tokio::test]
async fn a_prompt_may_take_longer_than_a_functions_attempt_and_is_shown_once() {
    let scratch = tempfile::tempdir().unwrap();
    let [answer, asked] = ["answer", "asked"].map(|it| scratch.path().join(it));
    fs::write(
        &answer,
        json!({"Version": 1, "AccessKeyId": "local", "SecretAccessKey": "local"}).to_string(),
    )
    .unwrap();
    read_with(
        &format!("credential_process = echo >>{asked:?} && sleep 6 && cat {answer:?}"),
        scratch.path(),
    )
    .await;
    assert_eq!(fs::read(asked).unwrap(), b"\n");
}

#[tokio::test]
async fn a_profile_from_aws_login_is_taken() {
    const SESSION: &str = "arn:aws:iam::000000000000:user/PowerUser";
    // The session's SHA-256.
    const CACHE_FILE: &str =
        "d19c78f768c6a12874de5f41d7f22cbb834ba205704102da0db20d8496efecb5.json";
    let token = json!({
        "accessToken": {
            "accessKeyId": "local", "secretAccessKey": "local", "sessionToken": "local",
            "accountId": "000000000000", "expiresAt": "2999-01-01T00:00:00Z",
        },
        "tokenType": "aws_sigv4", "refreshToken": "unused", "idToken": "unused", "clientId": "unused", "dpopKey": "unused",
    });
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join(CACHE_FILE), token.to_string()).unwrap();
    read_with(&format!("login_session = {SESSION}"), scratch.path()).await;
}
