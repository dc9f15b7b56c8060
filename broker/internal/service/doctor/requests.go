package doctor

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/coder/websocket"
	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
)

// uploadSize is past the 1 MiB that proxies tend to allow, and still quick to send.
const uploadSize = 2 << 20

// send takes the names and values of headers in turn.
func send(
	ctx context.Context, client *http.Client, method, target string, body []byte, headers ...string,
) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, target, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	for header := range slices.Chunk(headers, 2) {
		req.Header.Set(header[0], header[1])
	}
	return client.Do(req)
}

func (v *urlChecker) at(path string) string { return v.route.URL.String() + path }

// unexpectedResponse is one that did not come from the probe.
type unexpectedResponse struct {
	status    int
	brokerErr *fault.Error // nil unless a broker has answered
}

func (s unexpectedResponse) Error() string {
	return strings.TrimSpace(fmt.Sprint("the answer is ", s.status, " ", http.StatusText(s.status)))
}

// knock returns a request to the probe as this broker saw it.
func (v *urlChecker) sendProbe(ctx context.Context, body []byte, headers ...string) (*seenRequest, error) {
	v.probe.last.Store(nil)
	resp, err := send(ctx, v.client, http.MethodPost, v.at(mcpProbePath+v.probe.secret), body, headers...)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if seen := v.probe.last.Load(); seen != nil && resp.StatusCode == http.StatusNoContent {
		return seen, nil
	}
	brokerErr, _ := errors.AsType[*fault.Error](fault.FromResponse(resp))
	return nil, unexpectedResponse{resp.StatusCode, brokerErr}
}

// arrive returns nil unless the public URL leads to this very process.
func (v *urlChecker) checkArrival(ctx context.Context) (*arrival, diag.Finding) {
	const marker = "probe"
	a := &arrival{}
	var err error
	a.seenRequest, err = v.sendProbe(a.traceSender(ctx), nil, "Authorization", "Bearer "+marker)
	forward := fmt.Sprintf("Have every path of that address forwarded to %s, with no sign-in or redirect of a "+
		"proxy's own; or correct --public-url.", v.Network.Addr)
	switch unexpected, _ := errors.AsType[unexpectedResponse](err); {
	case unexpected.brokerErr != nil && unexpected.brokerErr.Code == fault.Forbidden:
		return nil, urlCheck.Failed(
			`Unless it is another broker that refuses, name the proxy in --trusted-proxies, and have it pass the host on. In nginx: "proxy_set_header Host $http_host;"`,
			"%s is refused on arrival: %.300s", v.route.URL, unexpected.brokerErr.Message)
	case unexpected.brokerErr != nil:
		return nil, urlCheck.Failed(
			"Stop the other broker, or point the name, the router or the proxy at this one; or correct --public-url.",
			"%s leads to another broker.", v.route.URL)
	case err != nil:
		return nil, urlCheck.Failed(forward, "%s does not lead to this broker: %s.", v.route.URL, diag.Cause(err))
	case a.authorization != marker:
		return a, urlCheck.Failed("Have the proxy pass the Authorization header on, unchanged.",
			"%s leads to this broker, but tokens are lost on the way.", v.route.URL)
	}
	return a, urlCheck.Passed("%s leads to this broker.", v.route.URL)
}

// checkOAuth takes a client's first steps. It compares the URLs that it is given, and follows none.
func (v *urlChecker) checkOAuth(ctx context.Context) diag.Finding {
	const resourcePath, serverPath = "/.well-known/oauth-protected-resource/mcp", "/.well-known/oauth-authorization-server"
	resp, err := send(ctx, v.client, http.MethodPost, v.at("/mcp"), nil)
	if err == nil {
		defer resp.Body.Close()
	}
	if err != nil || resp.StatusCode != http.StatusUnauthorized ||
		!strings.Contains(resp.Header.Get("WWW-Authenticate"), v.at(resourcePath)) {
		return oauthCheck.Failed(
			"Have the proxy pass the broker's 401 answers on as they are, with their WWW-Authenticate header.",
			"/mcp does not tell a client without a token where to sign in.")
	}
	for _, document := range []struct{ path, member, want string }{
		{resourcePath, "resource", v.at("/mcp")}, {serverPath, "issuer", v.at("")},
	} {
		if err := v.expect(ctx, document.path, document.member, document.want); err != nil {
			return oauthCheck.Failed("Have the proxy forward /.well-known/ to the broker; a rule for certificates "+
				"or for dot files often catches it.",
				"Clients cannot discover OAuth at %s: %s.", document.path, diag.Cause(err))
		}
	}
	return oauthCheck.Passed("Clients can discover where to sign in.")
}

func (v *urlChecker) expect(ctx context.Context, path, member, want string) error {
	resp, err := send(ctx, v.client, http.MethodGet, v.at(path), nil)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return unexpectedResponse{status: resp.StatusCode}
	}
	var document map[string]any
	if json.NewDecoder(io.LimitReader(resp.Body, 64<<10)).Decode(&document) != nil || document[member] != want {
		return fmt.Errorf("its %s is not %s", member, want)
	}
	return nil
}

func (v *urlChecker) checkWebSocket(ctx context.Context) diag.Finding {
	ctx, cancel := context.WithTimeout(ctx, diag.StepTimeout(v.route.Wait))
	defer cancel()
	//nolint:bodyclose // the library owns the body
	socket, resp, err := websocket.Dial(ctx, v.at(linkProbePath+v.probe.secret),
		&websocket.DialOptions{HTTPClient: v.client})
	switch {
	case err == nil:
		defer socket.CloseNow()
		if err = socket.Write(ctx, websocket.MessageBinary, []byte(probeEvent)); err == nil {
			_, _, err = socket.Read(ctx)
		}
	case resp != nil && resp.StatusCode != http.StatusSwitchingProtocols:
		err = unexpectedResponse{status: resp.StatusCode}
	}
	if err != nil {
		return diag.WebSocket.Failed(diag.PassUpgrades,
			"A WebSocket does not get through, so nodes cannot link: %s.", diag.Cause(err))
	}
	return diag.WebSocket.Passed("A WebSocket gets through, both ways.")
}

func (v *urlChecker) checkStream(ctx context.Context) diag.Finding {
	ctx, cancel := context.WithTimeout(ctx, v.route.Wait)
	defer cancel()
	resp, err := send(ctx, v.client, http.MethodPost, v.at(mcpProbePath+v.probe.secret), nil, "Accept", eventStream)
	if err == nil {
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			err = unexpectedResponse{status: resp.StatusCode}
		} else {
			_, err = io.ReadFull(resp.Body, make([]byte, len(probeEvent)))
		}
	}
	if err != nil {
		return streamCheck.Failed(
			`Turn off the proxy's buffering and compression of responses. In nginx: "proxy_buffering off;" In Caddy: "flush_interval -1". On a slow line, try a longer --wait.`,
			"An event is held back while its stream is open, so progress is lost and long calls time out: %s.",
			diag.Cause(err))
	}
	return streamCheck.Passed("Events arrive while their stream is open.")
}

func (v *urlChecker) checkUpload(ctx context.Context) diag.Finding {
	size := min(uploadSize, v.MaxRequest)
	// Asking first lets a refusal arrive before the connection is cut.
	seen, err := v.sendProbe(ctx, make([]byte, size), "Expect", "100-continue")
	if err != nil || seen.bodyBytes != size {
		return uploadCheck.Warned(
			fmt.Sprintf(`Let the proxy take requests of %s. In nginx: "client_max_body_size %dk;"`,
				humanize.IBytes(uint64(v.MaxRequest)), v.MaxRequest>>10),
			"A request of %s does not get through: %s.", humanize.IBytes(uint64(size)),
			diag.Cause(cmp.Or(err, io.ErrUnexpectedEOF)))
	}
	return uploadCheck.Passed("A request of %s gets through.", humanize.IBytes(uint64(size)))
}
