//! The SDK's settings, chosen for a short cold start and for calls that end before the deadline.

mod http;
mod roots;

use std::{sync::Arc, time::Duration};

use aws_config::{BehaviorVersion, ConfigLoader, timeout::TimeoutConfig};
use aws_smithy_runtime_api::client::http::{SharedHttpConnector, http_client_fn};

pub(crate) use self::http::Http;

/// Within a Region a connection takes milliseconds, so a slow one is better made again.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The SDK's own limit is five minutes, which one lost reply would turn into a lost batch.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);
/// Room for one attempt that times out and a second that does not.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts an SDK configuration with foldstream's HTTP client, timeouts and behaviour version.
///
/// Region, credentials and `AWS_ENDPOINT_URL` come from the usual places unless they are set on
/// the loader. Clients made from one configuration share their connections.
///
/// ```no_run
/// # async fn example() {
/// let sdk = foldstream_lambda::sdk_loader().load().await;
/// # }
/// ```
pub fn sdk_loader() -> ConfigLoader {
    let pools = Arc::default();
    let timeouts = TimeoutConfig::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .operation_attempt_timeout(ATTEMPT_TIMEOUT)
        .operation_timeout(OPERATION_TIMEOUT)
        .build();
    // Pinned, so that updating the SDK cannot change how calls are retried.
    #[allow(deprecated)]
    let version = BehaviorVersion::v2026_12_14();
    aws_config::defaults(version)
        .http_client(http_client_fn(move |settings, _| {
            SharedHttpConnector::new(Http {
                pools: Arc::clone(&pools),
                read_timeout: settings.read_timeout(),
            })
        }))
        .timeout_config(timeouts)
}
