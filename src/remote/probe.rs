//! Proof that the storage does what the cluster relies on, and telling a wrong setting from an outage.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{Request, Response, StatusCode};
use opendal::layers::TimeoutLayer;
use opendal::{Buffer, HttpBody, HttpTransport, HttpTransporter, OperationContext, Operator};

use super::{Backend, IfTaken, Remote, failure, says_taken};
use crate::model::{Error, ErrorCode, IoContext, Result, bail, error};

const PROBES: &str = "probes/";
/// How long storage that is down may delay a start.
const PATIENCE: Duration = Duration::from_secs(5);

enum Flaw {
    /// What was being tried, and how it failed.
    Failed(&'static str, opendal::Error),
    Overwrites,
    DoesNotList,
}

impl From<Flaw> for Error {
    fn from(flaw: Flaw) -> Self {
        match flaw {
            Flaw::Failed(step, cause) => failure(step, &cause),
            Flaw::Overwrites => error!(
                InvalidConfig,
                "remote storage overwrote a file that it was told to create only if absent; it must support \
                 conditional writes (If-None-Match)"
            ),
            Flaw::DoesNotList => {
                error!(InvalidConfig, "remote storage does not list a file that has just been written to it")
            }
        }
    }
}

impl Remote {
    /// With the usual retries, for a caller that cannot go on without the storage.
    pub async fn prove(&self) -> Result<()> {
        Ok(self.probe(&self.writer).await?)
    }

    /// One cheap request, for a node that is running.
    pub async fn check_reach(&self) -> Result<()> {
        let reach = async {
            match &self.backend {
                Backend::Folder(root) => tokio::fs::read_dir(root).await.map(drop).at(root),
                Backend::S3(_) => self.exists(&format!("{PROBES}reach")).await.map(drop),
            }
        };
        let late = |_| Err(error!(Unavailable, "there was no answer within {PATIENCE:?}"));
        tokio::time::timeout(PATIENCE, reach).await.unwrap_or_else(late)
    }

    /// `Unavailable` means that the storage, or the service that gives out credentials, is not answering
    /// just now. Any other failure is a wrong setting.
    pub async fn check_access(&self) -> Result<()> {
        let witness = Witness::default();
        let context = OperationContext::new().with_http_transport(HttpTransporter::new(witness.clone()));
        let timeouts = TimeoutLayer::new().with_timeout(PATIENCE).with_io_timeout(PATIENCE);
        let operator = self.plain.clone().with_context(context).layer(timeouts);
        let Ok(outcome) = tokio::time::timeout(2 * PATIENCE, self.probe(&operator)).await else {
            bail!(Unavailable, "remote storage does not answer");
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(Flaw::Failed(_, cause)) if lacks_credentials(&cause) && witness.asked_without_refusal() => {
                bail!(Unavailable, "the credentials for remote storage cannot be fetched just now")
            }
            Err(Flaw::Failed(step, cause)) if cause.is_temporary() => {
                Err(failure(step, &cause).with_code(ErrorCode::Unavailable))
            }
            Err(Flaw::Failed(step, cause)) => Err(failure(step, &cause)
                .with_code(ErrorCode::InvalidConfig)
                .context("check the bucket and the credentials")),
            Err(flaw) => Err(flaw.into()),
        }
    }

    async fn probe(&self, operator: &Operator) -> Result<(), Flaw> {
        let path = format!("{PROBES}{}", uuid::Uuid::new_v4());
        match self.place(operator, &path, "probe".into(), IfTaken::Keep).await {
            Err(cause) if !is_refusal_to_overwrite(&cause) => return Err(Flaw::Failed("creating a file", cause)),
            // A request that was retried may find the file that its first attempt made.
            _ => {}
        }
        let examined = self.examine(operator, &path).await;
        // After a refusal MinIO closes the connection without saying so, which can fail the next request.
        let deleted = match operator.delete(&path).await {
            Err(cause) if cause.is_temporary() => operator.delete(&path).await,
            outcome => outcome,
        };
        examined.and(deleted.map_err(|cause| Flaw::Failed("deleting a file", cause)))
    }

    async fn examine(&self, operator: &Operator, path: &str) -> Result<(), Flaw> {
        let listed = operator.list(PROBES).await.map_err(|cause| Flaw::Failed("listing files", cause))?;
        if !listed.iter().any(|entry| entry.path() == path) {
            return Err(Flaw::DoesNotList);
        }
        match self.place(operator, path, "again".into(), IfTaken::Keep).await {
            Ok(()) => Err(Flaw::Overwrites),
            Err(cause) if is_refusal_to_overwrite(&cause) => Ok(()),
            Err(cause) => Err(Flaw::Failed("creating a file only if absent", cause)),
        }
    }
}

fn is_refusal_to_overwrite(cause: &opendal::Error) -> bool {
    says_taken(cause) && !cause.is_temporary()
}

fn lacks_credentials(cause: &opendal::Error) -> bool {
    std::error::Error::source(cause).is_some_and(|source| source.is::<reqsign_core::Error>())
}

/// Watches the probe's requests. The signer reports only that it found no credentials, whether it had
/// nowhere to ask, was refused, or asked a service that is down.
#[derive(Clone, Default)]
struct Witness(Arc<AtomicBool>);

impl Witness {
    /// Of the latest request, if there was one.
    fn asked_without_refusal(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl HttpTransport for Witness {
    async fn fetch(&self, request: Request<Buffer>) -> opendal::Result<Response<HttpBody>> {
        let reply = HttpTransporter::default().fetch(request).await;
        let status = reply.as_ref().map(Response::status);
        let refused = matches!(status, Ok(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN));
        self.0.store(!refused, Ordering::Relaxed);
        reply
    }
}
