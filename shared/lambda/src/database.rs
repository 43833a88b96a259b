//! Opening a PostgreSQL database, with a password and root certificates that AWS keeps.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_config::SdkConfig;
use aws_credential_types::{Credentials, provider::ProvideCredentials};
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign},
    sign::v4,
};
use foldstream_log::{
    EventLog, Login, PostgresLog, PostgresOptions, failure::parse_json, sql::Database,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::{BoxError, Error, ErrorKind, Wiring, error::describe};

/// The longest that RDS takes.
const TOKEN_LIFETIME: Duration = Duration::from_secs(900);
/// What a signed URL escapes.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

/// The names of the variables that lead to one database.
#[derive(Clone, Copy)]
pub(crate) struct Variables {
    pub url: &'static str,
    secret: &'static str,
    roots: &'static str,
    iam: &'static str,
}

pub(crate) const EVENTS: Variables = Variables {
    url: "EVENTS_DATABASE_URL",
    secret: "EVENTS_DATABASE_SECRET",
    roots: "EVENTS_DATABASE_ROOTS_SECRET",
    iam: "EVENTS_DATABASE_IAM",
};
pub(crate) const MIRROR: Variables = Variables {
    url: "MIRROR_DATABASE_URL",
    secret: "MIRROR_DATABASE_SECRET",
    roots: "MIRROR_DATABASE_ROOTS_SECRET",
    iam: "MIRROR_DATABASE_IAM",
};

pub(crate) async fn open(wiring: &Wiring, url: String) -> Result<Arc<dyn EventLog>, Error> {
    Ok(Arc::new(open_log(wiring, url).await?))
}

pub(crate) async fn open_log(wiring: &Wiring, url: String) -> Result<PostgresLog, Error> {
    let log = EVENTS.options(wiring, url).await?.connect().await;
    log.map_err(|cause| EVENTS.unreached(cause))
}

impl Variables {
    /// The pool alone, with no log on it.
    pub(crate) async fn open(self, wiring: &Wiring, url: String) -> Result<Database, Error> {
        let database = self.options(wiring, url).await?.open().await;
        database.map_err(|cause| self.unreached(cause))
    }

    fn unreached(self, cause: foldstream_log::Error) -> Error {
        let kind = match cause.kind() {
            foldstream_log::ErrorKind::InvalidArgument => ErrorKind::Configuration,
            _ => ErrorKind::Service,
        };
        Error::caused(kind, &format!("connecting to {}", self.url), cause)
    }

    async fn options(self, wiring: &Wiring, url: String) -> Result<PostgresOptions, Error> {
        let Self {
            secret, roots, iam, ..
        } = self;
        let (config, sdk) = (wiring.config(), wiring.sdk().clone());
        let uses_iam = config.flag(iam)? == Some(true);
        let mut options = PostgresOptions::new(url);
        if let Some(id) = config.get(roots) {
            let pem = read_secret(&sdk, roots, &id).await;
            options =
                options.root_certificates(pem.map_err(|why| Error::new(ErrorKind::Service, why))?);
        }
        Ok(match (config.get(secret), uses_iam) {
            (None, false) => options,
            (Some(_), true) => {
                return Err(Error::configuration(format!(
                    "set {secret} or {iam}, not both"
                )));
            }
            (Some(id), false) => options.login(move |login| {
                let (sdk, id) = (sdk.clone(), id.clone());
                async move { with_secret(login, secret, &read_secret(&sdk, secret, &id).await?) }
            }),
            (None, true) => options.login(move |login| with_token(login, self, sdk.clone())),
        })
    }
}

async fn read_secret(sdk: &SdkConfig, variable: &str, id: &str) -> Result<String, String> {
    let request = aws_sdk_secretsmanager::Client::new(sdk).get_secret_value();
    let reply = request.secret_id(id).send().await;
    let reply = reply.map_err(|error| format!("reading {variable}: {}", describe(&error)))?;
    reply
        .secret_string
        .ok_or_else(|| format!("the secret in {variable} is not text"))
}

/// A secret is the JSON object that RDS keeps, or else the password itself.
fn with_secret(mut login: Login, variable: &str, secret: &str) -> Result<Login, BoxError> {
    #[derive(Deserialize)]
    struct Managed {
        username: Option<String>,
        password: String,
    }

    if !secret.trim_start().starts_with('{') {
        secret
            .trim_end_matches(['\r', '\n'])
            .clone_into(&mut login.password);
        return Ok(login);
    }
    let Managed { username, password } =
        parse_json(secret).map_err(|why| format!("the secret in {variable}: {why}"))?;
    (login.user, login.password) = (username.unwrap_or(login.user), password);
    Ok(login)
}

async fn with_token(
    mut login: Login,
    variables: Variables,
    sdk: SdkConfig,
) -> Result<Login, BoxError> {
    let Variables { url, iam, .. } = variables;
    let (Some(provider), Some(region)) = (sdk.credentials_provider(), sdk.region()) else {
        return Err(format!("{iam} needs AWS credentials and a Region").into());
    };
    if login.user.is_empty() {
        return Err(format!("{iam} needs a user in {url}").into());
    }
    let (credentials, server) = (
        provider.provide_credentials().await?,
        format!("{}:{}", login.host, login.port),
    );
    login.password = token(
        &server,
        &login.user,
        region.as_ref(),
        credentials,
        SystemTime::now(),
    )?;
    Ok(login)
}

/// RDS's token is a signed URL without its scheme. Making one takes no request.
fn token(
    server: &str,
    user: &str,
    region: &str,
    credentials: Credentials,
    now: SystemTime,
) -> Result<String, BoxError> {
    let unsigned = format!(
        "{server}/?Action=connect&DBUser={}",
        utf8_percent_encode(user, RESERVED)
    );
    let mut settings = SigningSettings::default();
    settings.expires_in = Some(TOKEN_LIFETIME);
    settings.signature_location = SignatureLocation::QueryParams;
    let identity = credentials.into();
    let parameters = v4::SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name("rds-db")
        .time(now)
        .settings(settings)
        .build()?;
    let url = format!("https://{unsigned}");
    let request = SignableRequest::new("GET", &url, std::iter::empty(), SignableBody::Bytes(&[]))?;
    let (signature, _) = sign(request, &parameters.into())?.into_parts();
    let signed = signature.params().iter();
    Ok(signed.fold(unsigned, |token, (name, value)| {
        format!("{token}&{name}={}", utf8_percent_encode(value, RESERVED))
    }))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_token_is_the_one_that_botocore_makes() {
        let expected = "db.example:5432/?Action=connect&DBUser=shop%20user&X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=AKIDEXAMPLE%2F20300131%2Feu-west-1%2Frds-db%2Faws4_request&X-Amz-Date=20300131T090000Z&X-Amz-Expires=900&X-Amz-SignedHeaders=host&X-Amz-Security-Token=to%2Fken%2B&X-Amz-Signature=ef1c5f92d739a5058db6302beec9b4853b981879218634cb8581fd2d8a4efa22";
        let credentials = Credentials::new(
            "AKIDEXAMPLE",
            "secret",
            Some("to/ken+".into()),
            None,
            "test",
        );
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_896_080_400);
        let token = token(
            "db.example:5432",
            "shop user",
            "eu-west-1",
            credentials,
            now,
        )
        .unwrap();
        assert_eq!(
            BTreeSet::from_iter(token.split('&')),
            BTreeSet::from_iter(expected.split('&'))
        );
    }
}
