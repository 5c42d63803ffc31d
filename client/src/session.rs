//! Opens sessions, and makes the handles and learners that they own.

use std::path::Path;
use std::time::Duration;

use gpud_proto::{CHUNK_BYTES, v1 as pb};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_stream::wrappers::ReceiverStream;

use crate::{Client, Error, Handle, Learner, Result};

/// The owner of learners and handles. Dropping it ends nothing; its tie or [`Self::close`] does.
#[derive(Clone, Debug)]
pub struct Session {
    client: Client,
    id: String,
}

impl Client {
    /// A new session that ends with this process.
    pub async fn session(&self, label: &str) -> Result<Session> {
        self.tied(label, pb::Tie::Caller, None).await
    }

    /// A new session that ends once it has gone unused for `lease`. If it has learners, they are
    /// parked instead.
    pub async fn detached_session(&self, label: &str, lease: Duration) -> Result<Session> {
        self.tied(label, pb::Tie::Detached, Some(lease.as_secs_f64())).await
    }

    /// This user's kept session, whose learners and handles stay until they are removed.
    pub async fn kept_session(&self) -> Result<Session> {
        self.tied("", pb::Tie::Kept, None).await
    }

    /// The session with this id, such as a detached one that another process opened.
    pub fn join_session(&self, id: impl Into<String>) -> Session {
        Session { client: self.clone(), id: id.into() }
    }

    async fn tied(&self, label: &str, tie: pb::Tie, lease_seconds: Option<f64>) -> Result<Session> {
        let (label, tie) = (label.into(), tie.into());
        let request = pb::OpenSessionRequest { label, tie, lease_seconds, resume: None };
        Ok(self.join_session(self.open_session(request).await?.id))
    }
}

impl Session {
    /// Its id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Makes a handle of all that `bytes` yields. A `&[u8]` will do.
    pub async fn put(&self, label: &str, mut bytes: impl AsyncRead + Unpin) -> Result<Handle> {
        let (pieces, stream) = tokio::sync::mpsc::channel(2);
        let feed = async move {
            loop {
                let mut data = Vec::with_capacity(CHUNK_BYTES);
                let mut piece = (&mut bytes).take(CHUNK_BYTES as u64);
                piece.read_to_end(&mut data).await.map_err(Error::io(format!("read {label}")))?;
                let (session, label, last) =
                    (self.id.clone(), label.into(), data.len() < CHUNK_BYTES);
                // If the daemon has stopped listening, the call says why.
                if pieces.send(pb::UploadRequest { session, label, data, last }).await.is_err()
                    || last
                {
                    return Ok::<_, Error>(());
                }
            }
        };
        let mut grpc = self.client.grpc.clone();
        let call = async { Ok(grpc.upload_handle(ReceiverStream::new(stream)).await?) };
        let ((), stored) = tokio::try_join!(feed, call)?;
        Ok(Handle::new(&self.client, stored.into_inner()))
    }

    /// Makes a handle of a file, labelled with the file's name.
    pub async fn put_file(&self, path: impl AsRef<Path>) -> Result<Handle> {
        let path = path.as_ref();
        let file = tokio::fs::File::open(path).await;
        let file = file.map_err(Error::io(format!("read {}", path.display())))?;
        self.put(&path.file_name().unwrap_or(path.as_os_str()).to_string_lossy(), file).await
    }

    /// Starts a learner on the best device, with this process's environment and directory.
    pub async fn create(&self, name: &str, model: pb::Model) -> Result<Learner> {
        let (name, model) = (Some(name.into()), Some(model));
        self.create_with(pb::CreateLearnerRequest { name, model, ..Default::default() }).await
    }

    /// Starts any learner. An empty `env` or `cwd` in the request stands for this process's.
    /// Dropping the future destroys the learner.
    pub async fn create_with(&self, mut request: pb::CreateLearnerRequest) -> Result<Learner> {
        self.client.check_understood(&request.model)?;
        request.session = self.id.clone();
        if request.env.is_empty() {
            request.env = gpud_wire::own_environment();
        }
        if request.cwd.is_empty() {
            let here = std::env::current_dir().map_err(Error::io("find the working directory"))?;
            request.cwd = here.to_string_lossy().into();
        }
        Ok(Learner::new(&self.client, self.client.create_learner(request).await?))
    }

    /// Its handles.
    pub async fn handles(&self) -> Result<Vec<Handle>> {
        let handles = self.client.handles(Some(&self.id)).await?.into_iter();
        Ok(handles.map(|handle| Handle::new(&self.client, handle)).collect())
    }

    /// Releases its handles and destroys its learners, which it returns with their receipts.
    pub async fn close(self) -> Result<Vec<pb::Learner>> {
        Ok(self.client.close_session(&self.id).await?)
    }
}
