//! The SDK's connections, and giving them all up when they may have died.
//!
//! While a function is frozen, its peers drop its idle connections, and it is not told. A pool
//! would then offer one dead connection after another, and each would use up one of a call's three
//! attempts. So one failure, or a long rest, replaces the whole pool.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{Provider, rustls_provider::CryptoMode},
};
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture, HttpConnectorSettings},
    orchestrator::HttpRequest,
    result::ConnectorError,
};

use super::{CONNECT_TIMEOUT, roots::bundled_roots};
use crate::BoxError;

/// Below the minute after which load balancers commonly drop an idle connection. It is measured by
/// the wall clock, which is set right after a freeze.
const MAX_REST: Duration = Duration::from_secs(50);
/// A request that is abandoned after this long has most likely met a connection that went silent.
const SUSPICIOUS_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct Http {
    pub(super) pools: Arc<Pools>,
    /// For a response to begin. Unlike an attempt's limit, it leaves out the wait for credentials.
    pub(super) read_timeout: Option<Duration>,
}

/// One connection pool for each scheme, made on first use.
///
/// The SDK's own client parses the root certificates again for every service client, and also
/// when the endpoint is plain HTTP.
#[derive(Debug, Default)]
pub(super) struct Pools(Mutex<[Option<Pool>; 2]>);

#[derive(Debug)]
struct Pool {
    connector: Arc<Connector>,
    used: SystemTime,
}

impl Pools {
    fn lock(&self) -> MutexGuard<'_, [Option<Pool>; 2]> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get(&self, is_tls: bool, now: SystemTime) -> Arc<Connector> {
        let slot = &mut self.lock()[usize::from(is_tls)];
        let awake = slot.take().filter(|it| now <= it.used + MAX_REST);
        let connector = awake.map_or_else(|| Arc::new(connector(is_tls)), |it| it.connector);
        Arc::clone(
            &slot
                .insert(Pool {
                    connector,
                    used: now,
                })
                .connector,
        )
    }

    /// Requests that are under way keep their connections.
    fn retire(&self, connector: &Arc<Connector>) {
        for slot in self.lock().iter_mut() {
            slot.take_if(|it| Arc::ptr_eq(&it.connector, connector));
        }
    }
}

fn connector(is_tls: bool) -> Connector {
    let settings = HttpConnectorSettings::builder().connect_timeout(CONNECT_TIMEOUT);
    let builder = Connector::builder().connector_settings(settings.build());
    if !is_tls {
        return builder.build_http();
    }
    builder
        .proxy_config(ProxyConfig::from_env())
        .tls_provider(Provider::Rustls(CryptoMode::Ring))
        .tls_context(bundled_roots().unwrap_or_default())
        .build()
}

/// A request under way. The SDK ends one that times out by dropping it.
struct Call {
    pools: Arc<Pools>,
    connector: Arc<Connector>,
    began: Instant,
    /// `None` until it has ended.
    was_answered: Option<bool>,
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self
            .was_answered
            .unwrap_or(self.began.elapsed() < SUSPICIOUS_WAIT)
        {
            self.pools.retire(&self.connector);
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
        let is_tls = !request.uri().starts_with("http://");
        let call = Call {
            pools: Arc::clone(&self.pools),
            connector: self.pools.get(is_tls, SystemTime::now()),
            began: Instant::now(),
            was_answered: None,
        };
        let (response, limit) = (call.connector.call(request), self.read_timeout);
        HttpConnectorFuture::new(async move {
            let mut call = call;
            let response = match limit {
                None => response.await,
                Some(limit) => tokio::time::timeout(limit, response)
                    .await
                    .unwrap_or_else(|late| Err(ConnectorError::timeout(late.into()))),
            };
            call.was_answered = Some(response.is_ok());
            response
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_is_kept_while_it_is_used_and_replaced_after_a_rest() {
        let (pools, start) = (Pools::default(), SystemTime::UNIX_EPOCH);
        let [first, second, third, fourth] =
            [0, 40, 80, 140].map(|it| pools.get(false, start + Duration::from_secs(it)));
        assert!(Arc::ptr_eq(&first, &second) && Arc::ptr_eq(&second, &third));
        assert!(!Arc::ptr_eq(&third, &fourth));
    }
}
