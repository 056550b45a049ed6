//! `keelson network`: the pod network's agent, and the tasks that share its process because they are idle in most clusters.

#[derive(clap::Args, Debug)]
#[group(skip)]
pub(crate) struct Options {
    #[command(flatten)]
    agent: keelson_cni::agent::Options,
    #[command(flatten)]
    balancer: keelson_balancer::Options,
    #[command(flatten)]
    ingress: keelson_ingress::Options,
}

pub(crate) async fn run(Options { agent, balancer, ingress }: Options) -> anyhow::Result<()> {
    let (kubeconfig, node) = (agent.kubeconfig.clone(), agent.node.clone());
    let announce = async {
        let Some(node) = &node else { return Ok(()) };
        keelson_balancer::run(kubeconfig.as_deref(), node, &balancer).await
    };
    let serve = keelson_ingress::run(kubeconfig.as_deref(), &ingress);
    tokio::try_join!(keelson_cni::agent::run(agent), announce, serve).map(drop)
}
