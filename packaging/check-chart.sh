#!/usr/bin/env bash
# Applies the Helm chart and the example jobs to an API server and an etcd on loopback. Nothing runs them there.

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../scripts/lib.sh"

need_conda servers openssl
need_conda kubernetes helm=kubernetes-helm kubectl=kubernetes-client kube-apiserver=kubernetes-server etcd
need_debian python3

work=$(mktemp -d)
servers=()
trap 'kill -9 "${servers[@]}"; wait 2>/dev/null; rm -rf "$work"' EXIT
read -r client peer api < <(python3 -c '
import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]))')

etcd --data-dir "$work/etcd" --listen-client-urls "http://127.0.0.1:$client" \
    --advertise-client-urls "http://127.0.0.1:$client" --listen-peer-urls "http://127.0.0.1:$peer" \
    --initial-advertise-peer-urls "http://127.0.0.1:$peer" --initial-cluster "default=http://127.0.0.1:$peer" \
    >"$work/etcd.log" 2>&1 &
servers+=($!)
openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >"$work/tokens"
kube-apiserver --etcd-servers "http://127.0.0.1:$client" --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
    --endpoint-reconciler-type none --secure-port "$api" --cert-dir "$work/certs" --token-auth-file "$work/tokens" \
    --service-account-key-file "$work/accounts.key" --service-account-signing-key-file "$work/accounts.key" \
    --service-account-issuer https://127.0.0.1 --service-cluster-ip-range 10.0.0.0/24 --allow-privileged \
    >"$work/api.log" 2>&1 &
servers+=($!)

export KUBECONFIG=$work/config HOME=$work
ask() { kubectl --server "https://127.0.0.1:$api" --certificate-authority "$work/certs/apiserver.crt" --token "$token" "$@"; }
deadline=$((SECONDS + 120))
until ask get namespace kube-system default &>/dev/null; do
    ((SECONDS < deadline)) || die "the API server did not start: $(tail -n 5 "$work/api.log")"
    sleep 1
done

chart=packaging/helm/warmfs-csi
apply() { ask apply --validate=strict --warnings-as-errors "$@"; }
render() { helm template warmfs "$chart" --namespace kube-system --kube-version 1.34.0 "$@"; }
helm lint --strict --kube-version 1.34.0 "$chart"
render | apply -f -
say "An update, with other values"
render --set-json 'cacheDirs=["/nvme0/a b"]' --set-json 'env=[{"name":"AWS_REGION","value":"eu-west-1"}]' \
    --set hostNetwork=true --set tokenAudience= | apply -f -
[[ $(ask -n kube-system get daemonset warmfs -o 'jsonpath={.metadata.generation}') == 2 ]] || die "the update changed nothing"
apply -f packaging/kubernetes/job.yaml
say "A job on the driver needs no privilege"
ask label namespace default pod-security.kubernetes.io/warn=restricted
apply -f packaging/kubernetes/csi-job.yaml
say "The API server takes the chart"
