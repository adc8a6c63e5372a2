// Runs a command in a new sandbox over gRPC, with stubs that are made from protos/ alone.
//
//	cd examples/go && GOOGLEAPIS=DIR ./generate && eval "$(sandmesh env)" && go run . uname -a
//
// For a stack with a private CA, set SSL_CERT_FILE to its certificate.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/signal"
	"syscall"
	"time"

	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "sandmesh-example/gen/sandmesh/v1"
)

// As with `docker run`: apart from any status that a command is likely to give.
const ownFailure = 125

func main() {
	// By default each of these would end the program before it deletes its sandbox.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGPIPE)
	code, err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = ownFailure
	}
	os.Exit(code)
}

func run(ctx context.Context, argv []string) (code int, err error) {
	if len(argv) == 0 {
		return 0, errors.New("usage: go run . COMMAND [ARGUMENT]")
	}
	api, err := connect(os.Getenv("SANDMESH_URL"))
	if err != nil {
		return 0, fmt.Errorf(`SANDMESH_URL: %w; first run: eval "$(sandmesh env)"`, err)
	}
	defer api.Close()
	exchange := &pb.ExchangeApiKeyRequest{ApiKey: os.Getenv("SANDMESH_API_KEY")}
	token, err := pb.NewTokenServiceClient(api).ExchangeApiKey(ctx, exchange)
	if err != nil {
		return 0, err
	}
	// Ctrl-C does not cut these calls short, so that a sandbox which was made is also deleted.
	manage := bearer(context.WithoutCancel(ctx), token.AccessToken)
	sandboxes := pb.NewSandboxServiceClient(api)

	sandbox := &pb.Sandbox{
		Template: "base",
		Labels:   map[string]string{"example": "go"},
		// In case this program is killed outright.
		Lifecycle: &pb.Lifecycle{IdleAction: pb.Lifecycle_IDLE_ACTION_DELETE},
	}
	creation, err := sandboxes.CreateSandbox(manage, &pb.CreateSandboxRequest{Sandbox: sandbox})
	if err != nil {
		return 0, err
	}
	var about pb.OperationMetadata
	if err = creation.Metadata.UnmarshalTo(&about); err != nil {
		return 0, err
	}
	defer func() {
		request := &pb.DeleteSandboxRequest{SandboxId: about.SandboxId}
		deletion, failure := sandboxes.DeleteSandbox(manage, request)
		if failure == nil {
			_, failure = finish(manage, api, deletion)
		}
		err = errors.Join(err, failure)
	}()
	if creation, err = finish(manage, api, creation); err != nil {
		return 0, err
	}
	if err = creation.GetResponse().UnmarshalTo(sandbox); err != nil {
		return 0, err
	}
	if sandbox.Session == nil {
		return 0, errors.New("the key needs the exec scope")
	}
	return execute(ctx, sandbox.Session, argv)
}

// execute runs a command on the data plane, prints its output, and returns its exit code.
func execute(ctx context.Context, session *pb.Session, argv []string) (int, error) {
	data, err := connect(session.Url)
	if err != nil {
		return 0, err
	}
	defer data.Close()
	// After a cut, the same request with Offset at the last chunk's end would go on from there.
	request := &pb.RunProcessRequest{
		SessionId: session.Id,
		Process:   &pb.Process{Argv: argv},
		RequestId: rand.Text(),
	}
	events, err := pb.NewProcessSessionServiceClient(data).RunProcess(bearer(ctx, session.Token), request)
	if err != nil {
		return 0, err
	}
	for {
		event, err := events.Recv()
		if err != nil {
			return 0, fmt.Errorf("the command gave no outcome: %w", err)
		}
		switch event := event.Event.(type) {
		case *pb.OutputEvent_Chunk:
			stream := os.Stdout
			if event.Chunk.Stream == pb.Stream_STREAM_STDERR {
				stream = os.Stderr
			}
			if _, err := stream.Write(event.Chunk.Data); err != nil {
				return 0, err
			}
		case *pb.OutputEvent_Gap:
			fmt.Fprintf(os.Stderr, "[%d bytes of output were not kept]\n", event.Gap.Size)
		case *pb.OutputEvent_Error:
			return 0, status.ErrorProto(event.Error)
		case *pb.OutputEvent_Outcome:
			if event.Outcome.Kind != pb.Outcome_KIND_EXITED {
				return 0, fmt.Errorf("the command ended as %s", event.Outcome.Kind)
			}
			return int(event.Outcome.GetExitCode()), nil
		}
	}
}

// finish waits for an operation, and returns it or its error.
func finish(ctx context.Context, api *grpc.ClientConn, operation *longrunningpb.Operation) (*longrunningpb.Operation, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	for !operation.Done {
		var err error
		request := &pb.WaitOperationRequest{Name: operation.Name}
		if operation, err = pb.NewOperationServiceClient(api).WaitOperation(ctx, request); err != nil {
			return nil, err
		}
	}
	return operation, status.ErrorProto(operation.GetError())
}

func connect(address string) (*grpc.ClientConn, error) {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Host == "" {
		return nil, fmt.Errorf("%q is not a URL", address)
	}
	security := credentials.NewTLS(nil)
	if parsed.Scheme == "http" {
		security = insecure.NewCredentials()
	}
	return grpc.NewClient(parsed.Host, grpc.WithTransportCredentials(security))
}

func bearer(ctx context.Context, token string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
}
