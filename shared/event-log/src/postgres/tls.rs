//! libpq's `sslmode` and `sslrootcert`, which the driver knows only in part, on rustls.

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::Error;

/// The value of `sslrootcert` that means the operating system's authorities.
const SYSTEM: &str = "system";

/// What the server's certificate must show.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Tls {
    /// A PEM file, or [`SYSTEM`]. Without it the connection is encrypted, and that is all.
    authorities: Option<String>,
    checks_name: bool,
}

impl Tls {
    /// Splits a URL into one that the driver accepts and the checks that it asks for.
    pub(super) fn take_from(url: &str) -> Result<(String, Self), Error> {
        // Like the driver, take all before an `@` as credentials, whatever it contains.
        let host = url.find('@').unwrap_or(0);
        let query = url[host..].find('?').filter(|_| url.contains("://"));
        let Some((base, query)) = query.map(|at| (&url[..host + at], &url[host + at + 1..])) else {
            return Ok((url.to_owned(), Self::default()));
        };
        let (mut kept, mut mode, mut authorities) = (Vec::new(), None, None);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", value)) => mode = Some(value),
                Some(("sslrootcert", value)) => {
                    authorities = Some(percent_decode_str(value).decode_utf8_lossy().into_owned());
                }
                _ => kept.push(pair),
            }
        }
        // Anyone can get a certificate from a public authority, so there only the name counts.
        let is_public = authorities.as_deref() == Some(SYSTEM);
        let mode = mode.unwrap_or(if is_public { "verify-full" } else { "prefer" });
        kept.push(match mode {
            "disable" => "sslmode=disable",
            "allow" | "prefer" => "sslmode=prefer",
            "require" | "verify-ca" | "verify-full" => "sslmode=require",
            other => {
                return Err(Error::argument(format!(
                    "the database URL's sslmode is {other:?}; \
                     use disable, prefer, require, verify-ca or verify-full"
                )));
            }
        });
        let authorities = match mode {
            "disable" => None,
            "verify-ca" | "verify-full" => authorities.or_else(|| Some(SYSTEM.to_owned())),
            _ => authorities,
        };
        let checks_name = mode == "verify-full" || authorities.as_deref() == Some(SYSTEM);
        Ok((
            format!("{base}?{}", kept.join("&")),
            Self {
                authorities,
                checks_name,
            },
        ))
    }

    /// `given` is PEM text that takes the place of what the URL says.
    pub(super) fn connector(&self, given: Option<&[u8]>) -> Result<MakeRustlsConnect, Error> {
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but starts far faster"
        )]
        let provider = crypto::ring::default_provider();
        let verifier = Verifier {
            roots: match given {
                Some(pem) => Some(roots(
                    "the root certificates",
                    CertificateDer::pem_slice_iter(pem).collect(),
                )?),
                None => self.authorities.as_deref().map(load_roots).transpose()?,
            },
            checks_name: self.checks_name || given.is_some(),
            algorithms: provider.signature_verification_algorithms,
        };
        let config = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .map_err(Error::backend)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        Ok(MakeRustlsConnect::new(config))
    }
}

fn load_roots(source: &str) -> Result<RootCertStore, Error> {
    let certificates = match source {
        SYSTEM => Ok(rustls_native_certs::load_native_certs().certs),
        path => CertificateDer::pem_file_iter(path).and_then(Iterator::collect),
    };
    roots(&format!("sslrootcert {source:?}"), certificates)
}

fn roots(
    name: &str,
    certificates: Result<Vec<CertificateDer<'_>>, pem::Error>,
) -> Result<RootCertStore, Error> {
    let refuse = |why: String| Error::argument(format!("cannot use {name}: {why}"));
    let certificates = certificates.map_err(|error| refuse(error.to_string()))?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err(refuse("it holds no certificate".into()));
    }
    Ok(roots)
}

#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let (certificate, algorithms) =
                (ParsedCertificate::try_from(end_entity)?, self.algorithms);
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                roots,
                chain,
                now,
                algorithms.all,
            )?;
            if self.checks_name {
                verify_server_name(&certificate, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_url_decides_what_is_checked() {
        for (query, driver, authorities, checks_name) in [
            (
                "application_name=x",
                "application_name=x&sslmode=prefer",
                None,
                false,
            ),
            ("sslmode=require", "sslmode=require", None, false),
            (
                "sslmode=disable&sslrootcert=ca",
                "sslmode=disable",
                None,
                false,
            ),
            (
                "sslrootcert=a%20b&sslmode=require",
                "sslmode=require",
                Some("a b"),
                false,
            ),
            (
                "sslmode=verify-ca&sslrootcert=ca",
                "sslmode=require",
                Some("ca"),
                false,
            ),
            ("sslmode=verify-ca", "sslmode=require", Some(SYSTEM), true),
            (
                "sslmode=verify-full&sslrootcert=ca",
                "sslmode=require",
                Some("ca"),
                true,
            ),
            ("sslrootcert=system", "sslmode=require", Some(SYSTEM), true),
        ] {
            let base = "postgres://me:why?&not@localhost/shop";
            let expected = Tls {
                authorities: authorities.map(str::to_owned),
                checks_name,
            };
            let found = Tls::take_from(&format!("{base}?{query}")).unwrap();
            assert_eq!(found, (format!("{base}?{driver}"), expected), "{query}");
        }
    }
}
