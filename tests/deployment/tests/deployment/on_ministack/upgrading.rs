//! Applications from `foldstream new`, deployed: the first release's, which is then upgraded, and
//! today's. Their functions are debug builds, which share the SDK with the other tests' builds.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::aws::{Aws, attribute, body, eventually, variables};
use super::stack::Stack;
use crate::template::root;

const RELEASE: &str = "5804e9a";
const OPENED: &str = "account:opened";
const WITHDRAWN: &str = "account:withdrawn";

struct App(PathBuf);

impl App {
    /// An empty folder, at the same path in each run.
    fn at(name: &str) -> Self {
        let top =
            std::env::var_os("FOLDSTREAM_TEST_INSTALL_FOLDER").expect("run scripts/test upgrade");
        let folder = Path::new(&top).join(name);
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        Self(folder)
    }

    /// The output of a line of shell, which must succeed. `$REPOSITORY` is this one.
    #[track_caller]
    fn run(&self, line: &str) -> String {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", line])
            .current_dir(&self.0)
            .envs(variables())
            .env("REPOSITORY", root());
        // Cargo set these for this test. Some build scripts watch them, and would run again.
        for (name, _) in std::env::vars()
            .filter(|(it, _)| it.starts_with("CARGO_PKG_") || it.starts_with("CARGO_MANIFEST_"))
        {
            shell.env_remove(name);
        }
        let ran = shell.output().unwrap();
        let [out, err] = [ran.stdout, ran.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(ran.status.success(), "{line}\n{out}\n{err}");
        out
    }

    fn edit(&self, file: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.0.join(file)).unwrap();
        assert!(text.contains(old), "{file} lacks {old}");
        fs::write(self.0.join(file), text.replace(old, new)).unwrap();
    }

    /// Deploys its template as it is, with each binary where its `CodeUri` points.
    async fn deploy(&self, aws: &Aws, stack: &str) -> Stack {
        self.run(
            r#"cargo build --quiet
            for package in $(sed -n 's/ *CodeUri: //p' template.yaml | sort -u); do
              mkdir -p "built/$package"
              strip -o "built/$package/bootstrap" "${CARGO_TARGET_DIR:-target}/debug/${package##*/}"
            done
            cp template.yaml built"#,
        );
        let template = self.0.join("built/template.yaml");
        Stack::deploy(
            aws,
            stack,
            template.to_str().unwrap(),
            "PublishInOrder=false",
        )
        .await
    }

    fn json(&self, command: &str) -> Vec<Value> {
        let lines = self.run(&format!("cargo run --quiet -- {command} --json"));
        lines.lines().map(|it| it.parse().unwrap()).collect()
    }
}

/// Points the functions that send effects at this queue.
async fn send_effects_to(aws: &Aws, url: &str) {
    for function in ["ProjectorFunction", "OutboxFunction"] {
        let name = aws.physical_id("upgraded", function).await;
        let now = aws
            .lambda
            .get_function_configuration()
            .function_name(&name)
            .send()
            .await
            .unwrap();
        let variables = aws_sdk_lambda::types::Environment::builder()
            .set_variables(now.environment.unwrap().variables);
        let update = aws
            .lambda
            .update_function_configuration()
            .function_name(name);
        update
            .environment(variables.variables("EFFECTS_QUEUE_URL", url).build())
            .send()
            .await
            .unwrap();
    }
}

#[tokio::test]
#[ignore = "needs sam, ministack and the repository's history: run scripts/test upgrade"]
async fn the_first_releases_stack_is_upgraded_in_place_and_loses_nothing() {
    let (aws, app) = (Aws::connect(), App::at("upgraded"));
    app.run(&format!(r#"cp -R "$REPOSITORY/tests/deployment/released/." .; git -C "$REPOSITORY" show {RELEASE}:Cargo.lock >Cargo.lock"#));
    let repository = root().canonicalize().unwrap().display().to_string();
    let released = format!(r#"git = "file://{repository}", rev = "{RELEASE}""#);
    app.edit("Cargo.toml", r#"git = "file:///foldstream""#, &released);
    let old = app.deploy(&aws, "upgraded").await;
    let (queue, views) = (old.output("EffectsQueueUrl"), old.output("ViewsTableName"));
    let cents = async |owner| aws.column(views, ("owner", owner), "cents").await;
    let opened = |owner: &str| (OPENED, json!({ "owner": owner }));
    let withdrawn = |cents: Value| (WITHDRAWN, json!({ "cents": cents }));

    // One effect lies in the queue, two wait in an outbox, and a stream is parked.
    old.append(&aws, "sent", &[opened("ada"), withdrawn(json!(1))])
        .await;
    eventually("the effects in the queue", 1, async || {
        aws.peek(queue).await.len()
    })
    .await;
    send_effects_to(&aws, &queue.replace(".fifo", "-missing.fifo")).await;
    old.append(
        &aws,
        "waiting",
        &[opened("bo"), withdrawn(json!(2)), withdrawn(json!(3))],
    )
    .await;
    old.append(
        &aws,
        "parked",
        &[opened("cy"), withdrawn(json!("four")), withdrawn(json!(5))],
    )
    .await;
    let held = || app.json("parked list --pending --stack upgraded").len();
    eventually("the rows and streams that are held", 2, async || held()).await;
    assert_eq!(
        (cents("bo").await, cents("cy").await),
        (vec![json!(-5)], vec![json!(0)])
    );

    // The manual's steps. The lock file has the versions that are already compiled.
    for (name, folder) in [
        ("", "cli"),
        ("-lambda", "lambda"),
        ("-local", "local"),
        ("-log", "event-log"),
        ("-projection", "projection"),
    ] {
        let line = |source| format!("\nfoldstream{name} = {{ {source}");
        app.edit(
            "Cargo.toml",
            &line(released.clone()),
            &line(format!(r#"path = "{repository}/shared/{folder}""#)),
        );
    }
    fs::write(
        app.0.join("template.overrides.yaml"),
        "Parameters: {EventSource: {Default: bank}}",
    )
    .unwrap();
    app.run(r#"cp "$REPOSITORY/Cargo.lock" .; cargo run --quiet -- template --force; cargo run --quiet -- plan --stack upgraded"#);
    let new = app.deploy(&aws, "upgraded").await;
    for output in [
        "EventsTableName",
        "ViewsTableName",
        "EffectsQueueUrl",
        "EventsTopicArn",
    ] {
        assert_eq!(new.output(output), old.output(output));
    }
    let mut notes = app.json("parked list --events --stack upgraded");
    assert_eq!(
        (notes.len(), notes.remove(0)["stream"].take()),
        (1, json!("parked"))
    );

    send_effects_to(&aws, queue).await;
    app.json("parked retry --all --pending --effects --yes --stack upgraded");
    app.json("parked skip balances parked --events --yes --stack upgraded");
    new.append(&aws, "sent", &[withdrawn(json!(6))]).await;
    let effects = aws.take(queue, "warn-low-balance", 5).await;
    let mut causes = Vec::from_iter(effects.iter().map(|it| attribute(it, "eventId")));
    causes.sort();
    assert_eq!(
        causes,
        ["parked:3", "sent:2", "sent:3", "waiting:2", "waiting:3"]
    );
    assert_eq!(
        [cents("ada").await, cents("bo").await, cents("cy").await],
        [[-7], [-5], [-5]]
    );
    app.json("verify balances --stack upgraded");
    eventually("the rows and streams that are held", 0, async || held()).await;
    assert_eq!(aws.peek(queue).await, []);
}

#[tokio::test]
#[ignore = "needs sam and ministack: run scripts/test upgrade"]
async fn a_second_destination_needs_no_edit_to_a_template() {
    let (aws, app) = (Aws::connect(), App::at("mailing"));
    app.run(r#"cargo run --quiet --locked --manifest-path "$REPOSITORY/shared/cli/Cargo.toml" -- new ."#);
    app.edit(
        "src/lib.rs",
        ".serve_rows(",
        r#".destination("mail", Destination::queue("MAIL_QUEUE_URL")).serve_rows("#,
    );
    app.edit(
        "src/balances.rs",
        "put(row).effect(",
        r#"put(row).effect_to("mail", &account).effect("#,
    );
    app.run("cargo run --quiet --locked -- template");
    let stack = app.deploy(&aws, "mailing").await;
    app.json("append events/sample.jsonl --stack mailing");

    assert_eq!(
        body(&aws.take(stack.output("MailQueueUrl"), "account", 1).await[0]),
        "account-1"
    );
    aws.take(stack.output("EffectsQueueUrl"), "warn-low-balance", 1)
        .await;
    app.json("plan --stack mailing");
}
