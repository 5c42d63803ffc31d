//! Finds, downloads and releases handles, which are bytes that the daemon holds.

use gpud_proto::{Fault, v1 as pb};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::{Client, Error, Result};

/// Immutable bytes in host memory. They stay until they are released or their session ends.
#[derive(Clone, Debug)]
pub struct Handle {
    client: Client,
    info: pb::Handle,
}

impl Client {
    /// The handle with this id.
    pub async fn find_handle(&self, id: &str) -> Result<Handle> {
        let found = self.grpc.clone().get_handle(pb::HandleRequest { handle: id.into() }).await?;
        Ok(Handle::new(self, found.into_inner()))
    }
}

impl Handle {
    pub(crate) fn new(client: &Client, info: pb::Handle) -> Self {
        Self { client: client.clone(), info }
    }

    /// Its id.
    pub fn id(&self) -> &str {
        &self.info.id
    }

    /// Its size, label and owner.
    pub fn info(&self) -> &pb::Handle {
        &self.info
    }

    /// The examples in it, whose inputs and targets are the arrays `x` and `y`.
    pub fn data(&self) -> pb::Data {
        pb::Data { handle: self.id().into(), ..Default::default() }
    }

    /// The examples that this function in it returns, in a Dataset, a DataLoader or a list.
    pub fn data_from(&self, entry: &str) -> pb::Data {
        let function = pb::DataFunction { entry: entry.into(), ..Default::default() };
        pb::Data { function: Some(function), ..self.data() }
    }

    /// The model that this function in it returns, with the default loss and optimiser.
    pub fn model(&self, entry: &str) -> pb::Model {
        pb::Model { source: self.id().into(), entry: entry.into(), ..Default::default() }
    }

    /// Writes all its bytes to `out`, and flushes that.
    pub async fn download(&self, mut out: impl AsyncWrite + Unpin) -> Result<()> {
        let request = pb::HandleRequest { handle: self.id().into() };
        let mut chunks = self.client.grpc.clone().download_handle(request).await?.into_inner();
        let mut received = 0;
        while let Some(pb::Chunk { data }) = chunks.message().await? {
            received += data.len() as u64;
            out.write_all(&data).await.map_err(Error::io("write the output"))?;
        }
        if received != self.info.nbytes {
            return Err(Fault::unavailable("the download ended early").into());
        }
        out.flush().await.map_err(Error::io("write the output"))
    }

    /// All its bytes.
    pub async fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.download(&mut bytes).await.map(|()| bytes)
    }

    /// Frees the memory, once no worker is using it.
    pub async fn release(self) -> Result<()> {
        Ok(self.client.release_handle(self.id()).await.map(drop)?)
    }
}
