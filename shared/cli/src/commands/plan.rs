use std::collections::BTreeMap;

use foldstream_projection::{Application, Consumer, Difference, Engine, Plan, Verdict};
use serde_json::json;

use crate::error::{Error, Result};
use crate::job;
use crate::options::Options;
use crate::output::{self, count};

/// Show how this build differs from what is deployed, changing nothing
///
/// Each difference is safe, needs a backfill, or is refused, and comes with what to do. It fails
/// if one is refused, as `setup` and so the deploy would.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  foldstream plan --stack shop")]
pub(super) struct Command {
    /// Do not count the effects that each backfill would cause, which reads the whole log
    #[arg(long)]
    no_count: bool,
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let engine = options.engine(application).await?;
        if let Err(why) = engine.application().validate() {
            output::note(format_args!("warning: {why}"));
        }
        let plan = engine.plan().await?;
        let refused = plan.refusals().count();
        // The exit code is true even if nobody reads on.
        let printed = self.print(options, &engine, &plan).await;
        match refused {
            0 => printed,
            _ => Err(Error::new(format!(
                "{} refused, so this build cannot be deployed",
                count(refused, "difference")
            ))),
        }
    }

    async fn print(&self, options: &Options, engine: &Engine, plan: &Plan) -> Result<()> {
        for difference in &plan.differences {
            print_difference(options, difference)?;
        }
        let mut backfills = BTreeMap::new();
        for Difference {
            projection,
            verdict,
            ..
        } in &plan.differences
        {
            if *verdict == Verdict::NeedsBackfill && !backfills.contains_key(projection) {
                let effects = match self.no_count {
                    true => None,
                    false => {
                        Some(job::count_effects(&engine.rehearsal().await?, projection).await?)
                    }
                };
                backfills.insert(projection, effects);
            }
        }
        print_summary(options, plan, &backfills)
    }
}

fn print_difference(options: &Options, difference: &Difference) -> Result<()> {
    let Difference {
        projection,
        verdict,
        detail,
        remedies,
        ..
    } = difference;
    if options.json {
        return output::line(json!({
            "kind": "difference", "projection": projection.to_string(), "verdict": verdict.to_string(),
            "detail": detail, "remedies": remedies,
        }));
    }
    output::line(format_args!("{verdict:16}  {projection}: {detail}"))?;
    for (place, remedy) in remedies.iter().enumerate() {
        let or = if place > 0 { "or " } else { "" };
        output::line(format_args!("{:20}{or}{remedy}", ""))?;
    }
    Ok(())
}

fn print_summary(
    options: &Options,
    plan: &Plan,
    backfills: &BTreeMap<&Consumer, Option<u64>>,
) -> Result<()> {
    let refused = plan.refusals().count();
    if options.json {
        let backfills = backfills.iter().map(
            |(version, effects)| json!({"projection": version.to_string(), "effects": effects}),
        );
        return output::line(
            json!({"kind": "summary", "deployed": plan.is_deployed, "refused": refused, "backfills": Vec::from_iter(backfills)}),
        );
    }
    match (plan.is_deployed, refused) {
        (true, _) => output::line("This build is the deployed one.")?,
        (false, 0) => output::line("This build can be deployed.")?,
        (false, _) => {}
    }
    for (version, effects) in backfills {
        let when = match (plan.is_deployed, refused) {
            (true, _) => "Next",
            (false, 0) => "After the deploy",
            (false, _) => "With each refusal accepted",
        };
        let stack = options
            .stack
            .as_ref()
            .map(|name| format!(" --stack {name}"));
        let causes = effects.map(|it| format!(", which would cause {}", count(it, "effect")));
        output::line(format_args!(
            "{when}: `backfill {version}{}`{}.",
            stack.unwrap_or_default(),
            causes.unwrap_or_default()
        ))?;
    }
    Ok(())
}
