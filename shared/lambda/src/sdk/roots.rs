//! The root certificates that AWS's endpoints are checked against.

use aws_smithy_http_client::tls::{TlsContext, TrustStore};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

/// Where Amazon Linux and Debian keep all their root certificates in one file.
const CERTIFICATE_BUNDLES: [&str; 2] = [
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/certs/ca-certificates.crt",
];

/// The system's roots from their one file. The default also opens every file of the certificate
/// folder, only to find the same roots again.
pub(super) fn bundled_roots() -> Option<TlsContext> {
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
