//! The sockets that kubelet calls: Identity, Node and plugin registration.

use std::convert::Infallible;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll};

use anyhow::{Context as _, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use prost::Message;
use tokio::net::UnixListener;
use tonic::Status;
use tonic::body::Body;
use tonic::server::{Grpc, UnaryService};

use super::messages::*;
use super::node::Node;
use super::refusal::Refusal;

pub const DRIVER_NAME: &str = "csi.warmfs.io";

#[derive(Clone)]
pub struct Services {
    pub node: Arc<Node>,
    pub node_id: String,
    pub endpoint: String,
}

impl Services {
    /// The socket is never removed: in a rolling update its name is the next driver's by then.
    pub fn listen(&self, path: &Path) -> anyhow::Result<()> {
        let bind = || {
            if let Ok(found) = path.symlink_metadata() {
                ensure!(found.file_type().is_socket(), "it exists, and is not a socket");
                std::fs::remove_file(path)?;
            }
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            let listener = UnixListener::bind(path)?;
            std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
            Ok(listener)
        };
        let listener = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
        let callers = futures_util::stream::poll_fn(move |context| {
            listener.poll_accept(context).map(|accepted| Some(accepted.map(|(stream, _)| stream)))
        });
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(self.clone(), callers));
        Ok(())
    }

    async fn route(self, request: http::Request<Body>) -> http::Response<Body> {
        let Self { node, node_id, endpoint } = self;
        let name = DRIVER_NAME.to_owned();
        match request.uri().path() {
            "/csi.v1.Identity/GetPluginInfo" => {
                let vendor_version = env!("CARGO_PKG_VERSION").into();
                answer(request, |()| Ok(PluginInfo { name, vendor_version })).await
            }
            "/csi.v1.Identity/GetPluginCapabilities" => answer(request, |()| Ok(())).await,
            "/csi.v1.Identity/Probe" => answer(request, |()| Ok(Probed { ready: Some(true) })).await,
            "/csi.v1.Node/NodeGetInfo" => answer(request, |()| Ok(NodeInfo { node_id })).await,
            "/csi.v1.Node/NodeGetCapabilities" => {
                let kinds = [GET_VOLUME_STATS, VOLUME_CONDITION, VOLUME_MOUNT_GROUP];
                let capabilities = kinds.map(|kind| NodeCapability { rpc: Some(kind) }).into();
                answer(request, |()| Ok(NodeCapabilities { capabilities })).await
            }
            "/csi.v1.Node/NodePublishVolume" => answer(request, move |it| node.publish(&it)).await,
            "/csi.v1.Node/NodeUnpublishVolume" => answer(request, move |it| node.unpublish(&it)).await,
            "/csi.v1.Node/NodeGetVolumeStats" => answer(request, move |it| node.stats(&it)).await,
            "/pluginregistration.Registration/GetInfo" => {
                let (kind, versions) = ("CSIPlugin".into(), vec!["1.0.0".into()]);
                answer(request, |()| Ok(Registration { kind, name, endpoint, versions })).await
            }
            "/pluginregistration.Registration/NotifyRegistrationStatus" => {
                let note = |RegistrationStatus { is_registered, error }| {
                    if !is_registered {
                        tracing::error!("kubelet did not register the driver: {error}");
                    }
                    Ok(())
                };
                answer(request, note).await
            }
            other => Status::unimplemented(format!("warmfs has no {other}")).into_http(),
        }
    }
}

impl tower_service::Service<http::Request<Body>> for Services {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        self.clone().route(request).map(Ok).boxed()
    }
}

/// `work` may block. It runs to its end even if the caller gives up, so that a retry finds it done.
async fn answer<Q: Message + Default + 'static, R: Message + 'static>(
    request: http::Request<Body>,
    work: impl FnOnce(Q) -> Result<R, Refusal> + Send + 'static,
) -> http::Response<Body> {
    Grpc::new(tonic_prost::ProstCodec::<R, Q>::default()).unary(Once(Some(work)), request).await
}

struct Once<F>(Option<F>);

impl<Q: Send + 'static, R: Send + 'static, F> UnaryService<Q> for Once<F>
where
    F: FnOnce(Q) -> Result<R, Refusal> + Send + 'static,
{
    type Response = R;
    type Future = BoxFuture<'static, Result<tonic::Response<R>, Status>>;

    fn call(&mut self, request: tonic::Request<Q>) -> Self::Future {
        let work = self.0.take().ok_or_else(|| Status::internal("one call was made twice"));
        let running = tokio::task::spawn_blocking(move || work?(request.into_inner()).map_err(Status::from));
        running.map(|done| done.map_err(|it| Status::internal(it.to_string()))?.map(Into::into)).boxed()
    }
}
