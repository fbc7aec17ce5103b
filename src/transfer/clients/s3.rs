//! Clients for S3-compatible stores.

use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{ClientConfigKey, RetryConfig};

/// Takes the endpoint, region and keys from the usual `AWS_*` variables. Returns whether there were
/// keys, since without them the client would ask the cloud's metadata address for some.
pub fn s3_builder(bucket: &str) -> (AmazonS3Builder, bool) {
    let retry = RetryConfig {
        max_retries: 5,
        retry_timeout: Duration::from_secs(60),
        ..RetryConfig::default()
    };
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
    let setting = |key| builder.get_config_value(&key).filter(|value| !value.is_empty());
    let has_keys = setting(AmazonS3ConfigKey::AccessKeyId).is_some();
    let is_plain = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint]
        .into_iter()
        .any(|key| setting(key).is_some_and(|endpoint| endpoint.starts_with("http://")));
    // The default of 30 seconds covers a whole request, which a large part on a slow link outlasts.
    let builder = builder
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "10m")
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), "2m");
    (builder.with_allow_http(is_plain), has_keys)
}

/// Returns the cause of a failure that no further try can cure. The store's own message may name the
/// operator's endpoint, so users are not shown that.
pub fn s3_refusal(error: &object_store::Error) -> Option<&'static str> {
    use object_store::Error::{PermissionDenied, Unauthenticated};
    // A failed listing is `Generic`, whatever its status.
    let says = |signs: &[&str]| signs.iter().any(|sign| error.to_string().contains(sign));
    if says(&["Received redirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraint"]) {
        Some("the bucket is in another region than AWS_DEFAULT_REGION names")
    } else if matches!(error, PermissionDenied { .. } | Unauthenticated { .. })
        || says(&["403 Forbidden", "401 Unauthorized"])
    {
        Some("the object store refuses the credentials")
    } else {
        says(&["NoSuchBucket"]).then_some("the object store has no such bucket")
    }
}
