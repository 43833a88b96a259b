//! The SDK's settings, chosen for a short cold start and for calls that end before the deadline.

use std::{sync::LazyLock, time::Duration};

use aws_config::{BehaviorVersion, ConfigLoader, timeout::TimeoutConfig};
use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{Provider, TlsContext, TrustStore, rustls_provider::CryptoMode},
};
use aws_smithy_runtime_api::client::{
    http::{
        HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector,
        http_client_fn,
    },
    orchestrator::HttpRequest,
};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::BoxError;

/// Within a Region a connection takes milliseconds, so a slow one is better made again.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The SDK's own limit is five minutes, which one lost reply would turn into a lost batch.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);
/// Room for one attempt that times out and a second that does not.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(10);

/// Where Amazon Linux and Debian keep all their root certificates in one file.
const CERTIFICATE_BUNDLES: [&str; 2] = [
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/certs/ca-certificates.crt",
];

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
    let connector = SharedHttpConnector::new(Http::default());
    let timeouts = TimeoutConfig::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .operation_attempt_timeout(ATTEMPT_TIMEOUT)
        .operation_timeout(OPERATION_TIMEOUT)
        .build();
    // Pinned, so that updating the SDK cannot change how calls are retried.
    #[allow(deprecated)]
    let version = BehaviorVersion::v2026_12_14();
    aws_config::defaults(version)
        .http_client(http_client_fn(move |_, _| connector.clone()))
        .timeout_config(timeouts)
}

/// One connection pool for each scheme, made on first use.
///
/// The SDK's own client parses the root certificates again for every service client, and also
/// when the endpoint is plain HTTP.
#[derive(Debug)]
pub(crate) struct Http {
    plain: LazyLock<Connector>,
    tls: LazyLock<Connector>,
}

impl Default for Http {
    fn default() -> Self {
        Self {
            plain: LazyLock::new(|| {
                Connector::builder()
                    .connector_settings(settings())
                    .build_http()
            }),
            tls: LazyLock::new(|| {
                Connector::builder()
                    .connector_settings(settings())
                    .proxy_config(ProxyConfig::from_env())
                    .tls_provider(Provider::Rustls(CryptoMode::Ring))
                    .tls_context(bundled_roots().unwrap_or_default())
                    .build()
            }),
        }
    }
}

impl Http {
    /// Sends one unsigned request, and gives the status of the response.
    pub(crate) async fn send(
        &self,
        method: &str,
        url: &str,
        body: String,
    ) -> Result<u16, BoxError> {
        let length = body.len().to_string();
        let mut request = HttpRequest::new(body.into());
        request.set_method(method)?;
        request.set_uri(url)?;
        request.headers_mut().insert("content-length", length);
        Ok(self.call(request).await?.status().as_u16())
    }
}

impl HttpConnector for Http {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let connector = if request.uri().starts_with("http://") {
            &self.plain
        } else {
            &self.tls
        };
        connector.call(request)
    }
}

fn settings() -> HttpConnectorSettings {
    HttpConnectorSettings::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .build()
}

/// The system's roots from their one file. The default also opens every file of the certificate
/// folder, only to find the same roots again.
fn bundled_roots() -> Option<TlsContext> {
    if std::env::var_os("SSL_CERT_DIR").is_some() {
        return None;
    }
    trust(match std::env::var_os("SSL_CERT_FILE") {
        Some(path) => std::fs::read(path).ok()?,
        None => CERTIFICATE_BUNDLES
            .iter()
            .find_map(|path| std::fs::read(path).ok())?,
    })
}

/// `None` unless every certificate is usable, because the SDK panics on one that is not.
fn trust(bundle: Vec<u8>) -> Option<TlsContext> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(&bundle) {
        roots.add(certificate.ok()?).ok()?;
    }
    if roots.is_empty() {
        return None;
    }
    TlsContext::builder()
        .with_trust_store(TrustStore::empty().with_pem_certificate(bundle))
        .build()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unusable_bundle_is_left_to_the_default_roots() {
        assert!(trust(Vec::new()).is_none());
        assert!(
            trust(b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n".into())
                .is_none()
        );
    }
}
