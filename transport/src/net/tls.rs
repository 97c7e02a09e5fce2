//! TLS 1.3 by rustls. The handshake binds the token's proofs to the session, so certificates are optional.

use std::{io, path::Path, sync::Arc};

use rustls::{
    ClientConfig, ConnectionCommon, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key},
    pki_types::{
        CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
        pem::PemObject,
    },
    server::AlwaysResolvesServerRawPublicKeys,
    sign::CertifiedKey,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::{BoxStream, Stream, denied, in_file, read_setting};

/// Equal at the two ends of one session, and in no other.
pub(super) type Binding = [u8; 32];

pub struct Tls {
    client: Arc<ClientConfig>,
    server: Option<Arc<ServerConfig>>,
    pub(super) has_certificates: bool,
}

impl Tls {
    /// A server shows a key that is made here, and only the token vouches for it.
    pub fn without_certificates() -> io::Result<Self> {
        let provider = provider();
        let secret = ring::signature::Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new())
            .map_err(|_| io::Error::other("cannot make a key"))?;
        let secret = PrivatePkcs8KeyDer::from(secret.as_ref().to_vec());
        let key = provider.key_provider.load_private_key(secret.into()).map_err(io::Error::other)?;
        let public = key.public_key().ok_or_else(|| io::Error::other("a key has no public half"))?.to_vec();
        let shown =
            AlwaysResolvesServerRawPublicKeys::new(CertifiedKey::new(vec![public.into()], key).into());
        let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));
        let client = client_builder()?.dangerous().with_custom_certificate_verifier(verifier);
        let server = server_builder()?.with_cert_resolver(Arc::new(shown));
        Ok(Self::new(client.with_no_client_auth(), Some(server), false))
    }

    /// Servers must show a certificate from `authority` for the host that was dialled. Serving takes an
    /// `identity`: the files of such a certificate and of its key.
    pub fn with_certificates(authority: &Path, identity: Option<(&Path, &Path)>) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(authority)? {
            roots.add(certificate).map_err(|error| in_file(authority, error))?;
        }
        let server = |(chain, key)| certified_server(chain, key);
        let client = client_builder()?.with_root_certificates(roots).with_no_client_auth();
        Ok(Self::new(client, identity.map(server).transpose()?, true))
    }

    fn new(mut client: ClientConfig, mut server: Option<ServerConfig>, has_certificates: bool) -> Self {
        client.resumption = Resumption::disabled();
        server.iter_mut().for_each(|server| server.send_tls13_tickets = 0);
        Self { client: client.into(), server: server.map(Arc::new), has_certificates }
    }

    pub fn can_serve(&self) -> bool {
        self.server.is_some()
    }

    pub(super) async fn connect(&self, stream: BoxStream, address: &str) -> io::Result<(BoxStream, Binding)> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = ServerName::try_from(if self.has_certificates { host } else { "shardwell" }.to_owned());
        let name = name.map_err(|_| denied(format!("no certificate can name the host {host:?}")))?;
        let stream = TlsConnector::from(self.client.clone()).connect(name, stream).await.map_err(refusal)?;
        let binding = binding(stream.get_ref().1)?;
        Ok((Box::new(TlsStream::from(stream)), binding))
    }

    pub(super) async fn accept(&self, stream: BoxStream) -> io::Result<(BoxStream, Binding)> {
        let server = self.server.clone().ok_or_else(|| denied("this side has no certificate"))?;
        let stream = TlsAcceptor::from(server).accept(stream).await.map_err(refusal)?;
        let binding = binding(stream.get_ref().1)?;
        Ok((Box::new(TlsStream::from(stream)), binding))
    }
}

/// The server's side alone, for callers that know nothing of tokens' proofs, such as browsers.
pub struct Certificate(Arc<ServerConfig>);

impl Certificate {
    pub fn load(chain: &Path, key: &Path) -> io::Result<Self> {
        Ok(Self(Arc::new(certified_server(chain, key)?)))
    }

    pub async fn accept(&self, stream: BoxStream) -> io::Result<BoxStream> {
        let stream = TlsAcceptor::from(self.0.clone()).accept(stream).await.map_err(refusal)?;
        Ok(Box::new(TlsStream::from(stream)))
    }
}

impl Stream for TlsStream<BoxStream> {}

fn certified_server(chain: &Path, key: &Path) -> io::Result<ServerConfig> {
    let secret = PrivateKeyDer::from_pem_slice(&read_setting(key)?)
        .map_err(|_| in_file(key, "it has no unencrypted private key in PEM form"))?;
    server_builder()?.with_single_cert(certificates(chain)?, secret).map_err(|error| in_file(key, error))
}

#[expect(deprecated, reason = "ring has no post-quantum exchange, but it builds in seconds and anywhere")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn client_builder() -> io::Result<rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier>> {
    let builder = ClientConfig::builder_with_provider(provider());
    builder.with_safe_default_protocol_versions().map_err(io::Error::other)
}

fn server_builder() -> io::Result<rustls::ConfigBuilder<ServerConfig, rustls::server::WantsServerCert>> {
    let builder = ServerConfig::builder_with_provider(provider());
    Ok(builder.with_safe_default_protocol_versions().map_err(io::Error::other)?.with_no_client_auth())
}

fn binding<Side>(session: &ConnectionCommon<Side>) -> io::Result<Binding> {
    session.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None).map_err(io::Error::other)
}

/// rustls reports its own verdicts as invalid data.
fn refusal(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::InvalidData { denied(format!("TLS: {error}")) } else { error }
}

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let found: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(&read_setting(path)?).map(Result::ok).collect();
    found.filter(|found| !found.is_empty()).ok_or_else(|| in_file(path, "it has no certificate in PEM form"))
}

/// Takes any key that the server really has.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = SubjectPublicKeyInfoDer::from(key.as_ref());
        verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
