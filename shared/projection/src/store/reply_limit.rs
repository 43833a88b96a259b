//! Turning a reply down by its length, before its body is read.
//!
//! A batch read cannot be given a limit in bytes, and the sizes of its items are not known before.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use aws_sdk_dynamodb::config::interceptors::BeforeDeserializationInterceptorContextRef;
use aws_sdk_dynamodb::config::{ConfigBag, Intercept, RuntimeComponents};

use crate::BoxError;

/// A limit on the replies to a run of requests, together.
#[derive(Clone, Debug)]
pub(super) struct ReplyLimit(Arc<(AtomicUsize, AtomicBool)>);

impl ReplyLimit {
    pub(super) fn new(bytes: usize) -> Self {
        Self(Arc::new((bytes.into(), false.into())))
    }

    pub(super) fn is_exceeded(&self) -> bool {
        self.0.1.load(Ordering::Relaxed)
    }
}

impl Intercept for ReplyLimit {
    fn name(&self) -> &'static str {
        "ReplyLimit"
    }

    fn read_after_transmit(
        &self,
        context: &BeforeDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let (left, exceeded) = &*self.0;
        let length = context.response().headers().get("content-length");
        let length: usize = length.and_then(|text| text.parse().ok()).unwrap_or(0);
        let spend = |left: usize| left.checked_sub(length);
        if left
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend)
            .is_err()
        {
            exceeded.store(true, Ordering::Relaxed);
            return Err("the reply is too large".into());
        }
        Ok(())
    }
}
