//! What is PostgreSQL's own.

mod connections;
mod locks;
mod relay;
mod tables;

use std::time::Duration;

use crate::store::{Postgres, database_url};

/// The test server's URL with more parameters.
fn url_with(parameters: &str) -> String {
    let url = database_url();
    format!(
        "{url}{}{parameters}",
        if url.contains('?') { '&' } else { '?' }
    )
}

/// Waits until some connection is queued for a lock that the test's own connection holds.
async fn until_blocked(postgres: &Postgres) {
    let blocked = "SELECT EXISTS (SELECT FROM pg_locks
                   WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid)))";
    for _ in 0..2000 {
        if postgres.value(blocked).await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    panic!("nothing waits for the lock");
}
