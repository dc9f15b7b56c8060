package doctor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/netip"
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

func (c *urlChecker) at(path string) string { return c.route.URL.String() + path }

// unexpectedResponse is a response that did not come from the probe.
type unexpectedResponse struct {
	status    int
	brokerErr *fault.Error // nil unless a broker has answered
}

func (s unexpectedResponse) Error() string {
	return strings.TrimSpace(fmt.Sprint("the answer is ", s.status, " ", http.StatusText(s.status)))
}

// sendProbe sends a request to the probe, and returns it as the broker saw it.
func (c *urlChecker) sendProbe(ctx context.Context, body []byte, headers ...string) (*seenRequest, error) {
	c.probe.last.Store(nil)
	resp, err := send(ctx, c.client, http.MethodPost, c.at(mcpProbePath+c.probe.secret), body, headers...)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if seen := c.probe.last.Load(); seen != nil && resp.StatusCode == http.StatusNoContent {
		return seen, nil
	}
	brokerErr, _ := errors.AsType[*fault.Error](fault.FromResponse(resp))
	return nil, unexpectedResponse{resp.StatusCode, brokerErr}
}

// checkArrival returns nil unless the public URL leads to this very process, or to a member of its cluster.
func (c *urlChecker) checkArrival(ctx context.Context) (*arrival, diag.Finding) {
	const marker = "probe"
	a := &arrival{}
	var err error
	a.seenRequest, err = c.sendProbe(a.traceSender(ctx), nil, "Authorization", "Bearer "+marker)
	forward := fmt.Sprintf("Have every path of that address forwarded to %s, with no sign-in or redirect of a "+
		"proxy's own; or correct --public-url.", c.Network.Addr)
	unexpected, _ := errors.AsType[unexpectedResponse](err)
	switch {
	case unexpected.brokerErr != nil && unexpected.brokerErr.Code == fault.Forbidden:
		return nil, urlCheck.Failed(`Unless it is another broker that refuses, name the proxy in `+
			`--trusted-proxies, and have it pass the host on. In nginx: "proxy_set_header Host $http_host;"`,
			"%s is refused on arrival: %.300s", c.route.URL, unexpected.brokerErr.Message)
	case unexpected.brokerErr != nil && unexpected.brokerErr.Code == fault.Unavailable:
		return nil, urlCheck.Failed("The other checks, or that broker's log, say why.",
			"%s leads to a broker that cannot serve: %.300s", c.route.URL, unexpected.brokerErr.Message)
	case unexpected.brokerErr != nil:
		return nil, urlCheck.Failed(
			"Stop the other broker, or point the name, the router or the proxy at this one; or correct --public-url.",
			"%s leads to another broker.", c.route.URL)
	case err != nil:
		return nil, urlCheck.Failed(forward, "%s does not lead to this broker: %s.", c.route.URL, diag.Cause(err))
	case a.Authorization != marker:
		return a, urlCheck.Failed("Have the proxy pass the Authorization header on, unchanged.",
			"%s leads to this broker, but tokens are lost on the way.", c.route.URL)
	}
	return a, urlCheck.Passed("%s leads to this broker.", c.route.URL)
}

func (c *urlChecker) checkWebSocket(ctx context.Context) diag.Finding {
	ctx, cancel := context.WithTimeout(ctx, diag.StepTimeout(c.route.Wait))
	defer cancel()
	//nolint:bodyclose // the library owns the body
	socket, resp, err := websocket.Dial(ctx, c.at(linkProbePath+c.probe.secret),
		&websocket.DialOptions{HTTPClient: c.client})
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

func (c *urlChecker) checkStream(ctx context.Context) diag.Finding {
	ctx, cancel := context.WithTimeout(ctx, c.route.Wait)
	defer cancel()
	resp, err := send(ctx, c.client, http.MethodPost, c.at(mcpProbePath+c.probe.secret), nil, "Accept", eventStream)
	if err == nil {
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			err = unexpectedResponse{status: resp.StatusCode}
		} else {
			_, err = io.ReadFull(resp.Body, make([]byte, len(probeEvent)))
		}
	}
	if err != nil {
		return streamCheck.Failed(`Turn off the proxy's buffering and compression of responses. `+
			`In nginx: "proxy_buffering off;" In Caddy: "flush_interval -1". On a slow line, try a longer --wait.`,
			"An event is held back while its stream is open, so progress is lost and long calls time out: %s.",
			diag.Cause(err))
	}
	return streamCheck.Passed("Events arrive while their stream is open.")
}

func (c *urlChecker) checkUpload(ctx context.Context) diag.Finding {
	size := min(uploadSize, c.MaxRequest)
	// Asking first lets a refusal arrive before the connection is cut.
	seen, err := c.sendProbe(ctx, make([]byte, size), "Expect", "100-continue")
	if err != nil || seen.BodyBytes != size {
		return uploadCheck.Warned(
			fmt.Sprintf(`Let the proxy take requests of %s. In nginx: "client_max_body_size %dk;"`,
				humanize.IBytes(uint64(c.MaxRequest)), c.MaxRequest>>10),
			"A request of %s does not get through: %s.", humanize.IBytes(uint64(size)),
			diag.Cause(cmp.Or(err, io.ErrUnexpectedEOF)))
	}
	return uploadCheck.Passed("A request of %s gets through.", humanize.IBytes(uint64(size)))
}

// arrival is one request, as both of its ends saw it.
type arrival struct {
	*seenRequest
	sender netip.AddrPort
}

func (a *arrival) traceSender(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		local, _ := netip.ParseAddrPort(got.Conn.LocalAddr().String()) // the zero address equals no source
		a.sender = netip.AddrPortFrom(local.Addr().Unmap().WithZone(""), local.Port())
	}})
}

// checkProxy asks whether the broker learns a client's true address, on which its limits on guessing rest.
func (c *urlChecker) checkProxy(ctx context.Context, a *arrival, ownCertificate bool) diag.Finding {
	const setHeader = `Have the proxy add the client's address. ` +
		`In nginx: "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;"`
	const shared = "all clients count as one address, and one of them can use up everybody's tries at signing in"
	source := a.Source.Addr()
	switch {
	case c.Network.TrustsEveryone():
		return proxyCheck.Failed("Narrow --trusted-proxies to the proxies' own addresses.",
			"--trusted-proxies covers every address, so a client can claim any.")
	case len(a.Hops) > 0 && a.Forwarded && source == a.Hops[0]:
		return proxyCheck.Passed("A trusted proxy passes each client's address on.")
	case len(a.Hops) > 0:
		return proxyCheck.Warned("Add "+source.String()+" to --trusted-proxies.",
			"The proxy at %s is not trusted, so %s.", source, shared)
	case a.Source == a.sender:
		return proxyCheck.Passed("Requests arrive directly.")
	}
	// This address is reserved for documentation, and is only put in a header.
	claim, err := c.sendProbe(ctx, nil, "X-Forwarded-For", "192.0.2.1")
	if err == nil && claim.Forwarded {
		return proxyCheck.Failed(setHeader+" If it cannot, take it out of --trusted-proxies.",
			"The trusted proxy at %s passes on whatever address a client claims, so the limits on guessing "+
				"do not hold.", source)
	}
	if ownCertificate {
		return proxyCheck.Passed(
			"Requests arrive through a router or a TCP relay at %s, which leaves TLS to the broker.", source)
	}
	return proxyCheck.Warned(setHeader+" Then name "+source.String()+" in --trusted-proxies.",
		"The proxy at %s sends no X-Forwarded-For, so %s.", source, shared)
}
