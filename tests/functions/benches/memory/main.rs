//! Each function's peak memory on its worst cases, beside what the template gives it.
//!
//! The argument is the folder that holds `FUNCTION/bootstrap` for each function. They run as
//! processes against the embedded services, which run in this one. `scripts/bench worst` calls it.

mod cases;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/functions/lambda_api.rs"]
mod lambda_api;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/functions/payloads.rs"]
mod payloads;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/functions/world.rs"]
mod world;

use std::path::PathBuf;

use serde_json::Value;
use tokio::process::{Child, Command};
use yaml_rust2::YamlLoader;

use self::{lambda_api::LambdaApi, world::World};

/// A function that is running.
struct Function {
    name: &'static str,
    megabytes: i64,
    process: Child,
    api: LambdaApi,
}

/// The template's default for this function, in Lambda's megabytes, which are MiB.
fn template_megabytes(function: &str) -> i64 {
    let template = YamlLoader::load_from_str(include_str!("../../../../template.yaml"));
    let parameter = match function {
        "publisher" => "PublisherMemorySize",
        _ => "MemorySize",
    };
    let default = &template.expect("the template is YAML")[0]["Parameters"][parameter]["Default"];
    default.as_i64().expect("the parameter has a default")
}

impl Function {
    async fn start(name: &'static str, world: &World) -> Self {
        let folder = std::env::args().nth(1).filter(|it| !it.starts_with("--"));
        let folder = PathBuf::from(folder.expect("the folder of the built functions"));
        let (api, megabytes) = (LambdaApi::start().await, template_megabytes(name));
        let process = Command::new(folder.join(name).join("bootstrap"))
            .env_clear()
            .envs(world.services.variables())
            .envs(&world.variables)
            .env("AWS_LAMBDA_RUNTIME_API", &api.address)
            .env("AWS_LAMBDA_FUNCTION_NAME", name)
            .env("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", megabytes.to_string())
            .env("AWS_LAMBDA_FUNCTION_VERSION", "1")
            .env("LOG_LEVEL", "warn")
            .env("METRICS", "off")
            .stdout(std::io::stderr())
            .kill_on_drop(true)
            .spawn()
            .expect("the function is built");
        Self {
            name,
            megabytes,
            process,
            api,
        }
    }

    /// Invokes it until its answer `is_done`, as Lambda or the schedule would.
    async fn invoke_until(&mut self, payload: &str, is_done: impl Fn(&Value) -> bool) {
        for _ in 0..10 {
            self.api.enqueue(payload);
            if is_done(&self.api.expect("/response").await) {
                return;
            }
        }
        panic!("{} did not finish in ten invocations", self.name);
    }

    /// Prints the process's peak resident size, and ends it.
    fn report(self, case: &str) {
        let pid = self.process.id().expect("the function is still running");
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).expect("Linux");
        let mut words = status
            .split_whitespace()
            .skip_while(|word| *word != "VmHWM:");
        let kibibytes: i64 = words.nth(1).and_then(|it| it.parse().ok()).expect("VmHWM");
        let (name, peak, limit) = (self.name, kibibytes / 1_024, self.megabytes);
        let fits = if peak < limit { "yes" } else { "**no**" };
        println!("| `{name}` | {case} | {peak} | {limit} | {fits} |");
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!("| Function | Case | Peak memory, MiB | Template, MiB | Fits |");
    println!("| --- | --- | --: | --: | --- |");
    cases::large_rows(100, "eight-ch").await;
    cases::large_rows(20, "1").await;
    cases::long_backlogs().await;
    cases::large_effects().await;
    cases::large_gaps().await;
    cases::first_setup().await;
}
