package api

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"runtime"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/openapi"
	"github.com/nexusd/nexusd/internal/sysdir"
)

// ErrNoBroker is a data directory on which none runs.
var ErrNoBroker = errors.New("no broker is running")

var errNoName = fault.New(fault.InvalidArgument, "An empty text, or dots, are no name or id.")

// ErrOtherUser refuses a command on another user's data directory.
func ErrOtherUser(dataDir string) error {
	if sysdir.Of("nexusd").Owns(dataDir) {
		return fmt.Errorf(`%s belongs to the nexusd service; repeat this command after "sudo -u nexusd"`, dataDir)
	}
	return fmt.Errorf("%s belongs to another user; run this command as the user that runs the broker", dataDir)
}

// Client manages the broker that runs on a data directory, or else the Remote one if that is set.
type Client struct {
	DataDir string
	Remote  *Remote
}

// Do is Open for an answer in JSON. It is for a caller that has no Route.
func (c Client) Do(ctx context.Context, method, path string, body, answer any) error {
	content, err := c.Open(ctx, method, path, body)
	if err != nil {
		return err
	}
	defer content.Close()
	return json.NewDecoder(content).Decode(answer)
}

// Open sends body, as JSON unless it is nil, None or a reader, and returns that of a successful answer.
func (c Client) Open(ctx context.Context, method, target string, body any) (io.ReadCloser, error) {
	content, isReader := body.(io.Reader)
	if _, isNone := body.(None); body != nil && !isNone && !isReader {
		content = bytes.NewReader(mcp.Encode(body))
	}
	req, err := http.NewRequestWithContext(ctx, method, "http://localhost"+target, content)
	if err != nil {
		return nil, err
	}
	if content != nil && !isReader {
		req.Header.Set("Content-Type", "application/json")
	}
	resp, err := c.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode/100 != 2 {
		defer resp.Body.Close()
		if resp.StatusCode/100 == 3 { // the mux has cleaned the path
			return nil, errNoName
		}
		return nil, fault.FromResponse(resp)
	}
	return resp.Body, nil
}

// RoundTrip sends an http request to the broker, whatever host it names.
func (c Client) RoundTrip(req *http.Request) (*http.Response, error) {
	if c.Remote != nil {
		return c.Remote.RoundTrip(req)
	}
	transport := &http.Transport{
		DisableKeepAlives: true, DisableCompression: true, DialContext: c.dial, ExpectContinueTimeout: time.Minute,
	}
	return transport.RoundTrip(req)
}

func (c Client) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	conn, err := edge.DialLocal(ctx, c.DataDir)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, ErrOtherUser(c.DataDir)
	case err != nil:
		return nil, fmt.Errorf("%w on %s; %s", ErrNoBroker, c.DataDir, c.howToFindOne())
	}
	return conn, nil
}

func (c Client) howToFindOne() string {
	switch service := sysdir.Of("nexusd"); {
	case runtime.GOOS == "windows":
		return `sign in to one with "nexusd login URL"`
	case service.Dir == "":
		return `start one with "nexusd serve", or name its --data-dir; for one elsewhere, run "nexusd login URL"`
	case service.Owns(c.DataDir):
		return `start it with "sudo systemctl start nexusd"; "sudo journalctl --unit nexusd" has its log`
	case service.Reachable():
		return "for the system service's, add --data-dir " + service.Dir
	}
	return "for the system service's, repeat this command with sudo"
}

// WithQuery returns the route with a query, for Call, Send or Open.
func (route Route[Body, Answer]) WithQuery(query url.Values) Route[Body, Answer] {
	route.query = query
	return route
}

// Call requests the route with no body. args are the values of the pattern's wildcards, in order.
func (route Route[Body, Answer]) Call(ctx context.Context, client *Client, args ...string) (Answer, error) {
	return decodeAnswer[Answer](route.open(ctx, client, nil, args))
}

// Send is Call with a body.
func (route Route[Body, Answer]) Send(ctx context.Context, client *Client, body Body, args ...string) (Answer, error) {
	return decodeAnswer[Answer](route.Open(ctx, client, body, args...))
}

// Open is Send for an answer that the caller reads, and closes, itself.
func (route Route[Body, Answer]) Open(
	ctx context.Context, client *Client, body Body, args ...string,
) (io.ReadCloser, error) {
	return route.open(ctx, client, body, args)
}

func (route Route[Body, Answer]) open(ctx context.Context, c *Client, body any, args []string) (io.ReadCloser, error) {
	method, target, _ := strings.Cut(route.Pattern, " ")
	wildcards := openapi.Wildcard.FindAllString(target, -1)
	if len(wildcards) != len(args) {
		return nil, fmt.Errorf("%s takes %d arguments, not %d", route.Pattern, len(wildcards), len(args))
	}
	for i, wildcard := range wildcards {
		if args[i] == "" { // the path would be another route's, or none
			return nil, errNoName
		}
		target = strings.Replace(target, wildcard, url.PathEscape(args[i]), 1)
	}
	if len(route.query) > 0 {
		target += "?" + route.query.Encode()
	}
	return c.Open(ctx, method, target, body)
}

func decodeAnswer[Answer any](content io.ReadCloser, err error) (answer Answer, _ error) {
	if err != nil {
		return answer, err
	}
	defer content.Close()
	err = json.NewDecoder(content).Decode(&answer)
	return answer, err
}
