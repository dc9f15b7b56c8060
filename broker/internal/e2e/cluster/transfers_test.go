//go:build cluster

package cluster

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

// steering is a balancer that sends each new connection to the broker that a test has chosen.
type steering struct {
	URL    string
	target atomic.Pointer[testbed.Broker]
	// open has each connection, with its broker. moved counts the bytes of each broker's.
	open  sync.Map
	moved map[*testbed.Broker]*atomic.Int64
}

func newSteering(t *testing.T, brokers []*testbed.Broker, first int) *steering {
	listener := must.Get(net.Listen("tcp", "127.0.0.1:0"))
	s := &steering{URL: "http://" + listener.Addr().String(), moved: map[*testbed.Broker]*atomic.Int64{}}
	for _, b := range brokers {
		s.moved[b] = new(atomic.Int64)
	}
	s.target.Store(brokers[first])
	var copying sync.WaitGroup
	accepting := testbed.Async(func() error {
		for {
			near, err := listener.Accept()
			if err != nil {
				return err
			}
			b := s.target.Load()
			far, err := net.Dial("tcp", b.Config.Listen)
			if err != nil {
				_ = near.Close()
				continue
			}
			s.open.Store(near, b)
			for _, ends := range [][2]net.Conn{{near, far}, {far, near}} {
				copying.Go(func() {
					_, _ = io.Copy(ends[0], io.TeeReader(ends[1], byteCounter{s.moved[b]}))
					_ = ends[0].Close()
					s.open.Delete(near)
				})
			}
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		<-accepting
		s.cut()
		copying.Wait()
	})
	return s
}

type byteCounter struct{ *atomic.Int64 }

func (c byteCounter) Write(data []byte) (int, error) {
	c.Add(int64(len(data)))
	return len(data), nil
}

func (s *steering) cut() {
	for conn := range s.open.Range {
		_ = conn.(net.Conn).Close()
	}
}

func (s *steering) connectionsTo(b *testbed.Broker) (count int) {
	for _, to := range s.open.Range {
		if to == b {
			count++
		}
	}
	return count
}

// sharingNode starts a node whose writable share holds data as "f", and returns the share.
func sharingNode(b *testbed.Broker, name, endpoint string, data string) (*testbed.Node, string) {
	dir := b.T.TempDir()
	must.Do(os.WriteFile(filepath.Join(dir, "f"), []byte(data), 0o600))
	return b.Pair(name, endpoint).Connect(agentlink.Config{WriteShares: []string{dir}}), dir
}

func fileHolds(t *testing.T, path, data string) {
	t.Helper()
	check.Equal(t, "the SHA-256 of "+path, sha256.Sum256(must.Get(os.ReadFile(path))), sha256.Sum256([]byte(data)))
}

// pathOf lets a client use a link at its own broker.
func pathOf(link string) string { return must.Get(url.Parse(link)).EscapedPath() }

func uploadPath(c testbed.Client, name string) string {
	c.T.Helper()
	described := c.Call("file_upload", `{"node_id":"n","path":"`+name+`"}`).Text(c.T)
	return pathOf(must.Decode[struct{ URL string }](described).URL)
}

// putSlowly starts an upload, and returns once the node has its start.
func putSlowly(c testbed.Client, path, start string) (rest *io.PipeWriter, status <-chan int) {
	body, rest := io.Pipe()
	c.T.Cleanup(func() { _ = rest.Close() })
	status = testbed.Async(func() int {
		response, err := c.HTTP.Do(must.Get(http.NewRequest(http.MethodPut, c.URL+path, body)))
		if err != nil {
			return 0
		}
		defer response.Body.Close()
		return response.StatusCode
	})
	must.Get(io.WriteString(rest, start))
	check.Eventually(c.T, "the start to arrive", func() bool {
		return c.Do(http.MethodHead, path, "").Header.Get("Upload-Offset") == fmt.Sprint(len(start))
	})
	return rest, status
}

func TestALinkWorksAndResumesAtAnyBroker(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3)
	data := string(testbed.RandomBytes(1<<20 + 7))
	_, share := sharingNode(brokers[0], "n", brokers[2].URL, data)
	download, upload := pathOf(brokers[1].Publish("f").URL), uploadPath(brokers[0].Client, "up")
	random := rand.New(rand.NewPCG(2, 3))
	for i, b := range brokers {
		b.Get(download).Equals(t, 200, data)
		check.Equal(t, "HEAD", b.Do(http.MethodHead, download, "").Status, 200)
		for range 5 {
			first := random.IntN(len(data))
			last := first + random.IntN(min(len(data)-first, 100_000))
			b.Get(download, "Range", fmt.Sprintf("bytes=%d-%d", first, last)).Equals(t, 206, data[first:last+1])
		}
		from, to := i*len(data)/3, (i+1)*len(data)/3
		put := b.Do(http.MethodPut, upload, data[from:to],
			"Content-Range", fmt.Sprintf("bytes %d-%d/%d", from, to-1, len(data)))
		check.Equal(t, "the offset after "+put.Body, put.Header.Get("Upload-Offset"), fmt.Sprint(to))
	}
	fileHolds(t, filepath.Join(share, "up"), data)

	_, other := sharingNode(brokers[0], "other", brokers[1].URL, "")
	brokers[0].Call("fleet_copy", `{"from_node":"n","from_path":"f","to_node":"other","to_path":"copy"}`).Text(t)
	fileHolds(t, filepath.Join(other, "copy"), data)

	m := testbed.NewMachine(t, "NEXUS_DATA_DIR="+brokers[0].Config.DataDir)
	m.Sh("nexusd cp n:f here && nexusd cp here other:there")
	fileHolds(t, filepath.Join(other, "there"), data)
}

func TestANodesLimitOfTransfersIsOneForAllBrokers(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 2, func(c *broker.Config) { c.Limits.NodeDownloads = 1 })
	sharingNode(brokers[0], "n", brokers[0].URL, "")
	rest, stored := putSlowly(brokers[0].Client, uploadPath(brokers[0].Client, "a"), "half")
	second := uploadPath(brokers[1].Client, "b")
	brokers[1].Do(http.MethodPut, second, "b").Contains(t, http.StatusTooManyRequests, "NODE_BUSY")
	another := brokers[1].NamedToken("another")
	another.Do(http.MethodPut, uploadPath(another, "c"), "c").Contains(t, http.StatusCreated)
	must.Do(rest.Close())
	check.Equal(t, "the first", check.Receive(t, stored), http.StatusCreated)
	brokers[1].Do(http.MethodPut, second, "b").Contains(t, http.StatusCreated)
}

func TestACopyGoesOnWhenItsBrokerStops(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3)
	_, share := sharingNode(brokers[1], "n", brokers[1].URL, "")
	g, ad := mock.NewGate(), brokers[2].NewAgentDock("dock")
	ad.Operations["artifact.read"] = func(ctx context.Context, arguments string) any {
		if must.Decode[struct{ Offset int }](arguments).Offset >= 1<<20 {
			return testbed.Gated(g, ad.ReadFile)(ctx, arguments)
		}
		return ad.ReadFile(ctx, arguments)
	}
	ad.Connect()
	started := brokers[0].Call("fleet_copy",
		`{"from_node":"dock","from_path":"2000000","to_node":"n","to_path":"copy","wait_seconds":0}`).Text(t)
	result := fmt.Sprintf(`{"handle":%q}`, must.Decode[struct{ Handle string }](started).Handle)
	check.Receive(t, g.Started)
	brokers[0].Stop()
	g.Release()
	check.Contains(t, brokers[2].Call("fleet_result", result).Text(t), `"status":"ok"`)
	fileHolds(t, filepath.Join(share, "copy"), string(testbed.RandomBytes(2_000_000)))
}

func TestADownloadThatFailedItsCheckResumesAtNoBroker(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 2)
	ad := brokers[0].NewAgentDock("n")
	ad.Connect()
	file := brokers[0].Publish("300000")
	ad.File(file.ID).Data[70_000]++
	check.Equal(t, "cut off", brokers[1].Get(pathOf(file.URL)).Err != nil, true)
	brokers[0].Get(pathOf(file.URL), "Range", "bytes=299999-").Contains(t, 502, "FILE_CORRUPT")
}

func TestTransfersOutlastTheirNodesMoveButNotTheirToken(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3)
	entry, balancer := brokers[0], newSteering(t, brokers, 1)
	data := string(testbed.RandomBytes(testbed.StallSize))
	node, share := sharingNode(entry, "n", balancer.URL, data)
	download := entry.StallDownload(pathOf(entry.Publish("f").URL))
	defer download.Body.Close()
	rest, stored := putSlowly(entry.Client, uploadPath(entry.Client, "up"), data[:1000])
	const step = 1 << 20
	read := make([]byte, len(data)-1)
	for i, move := range []func(){balancer.cut, balancer.cut, brokers[1].Stop} {
		if i == 2 { // back to the one that stops
			balancer.target.Store(brokers[1])
			balancer.cut()
			check.Eventually(t, "its return", func() bool {
				return strings.Count(brokers[1].Log.String(), "node linked") == 2
			})
		}
		balancer.target.Store(brokers[[]int{2, 0, 2}[i]])
		move()
		must.Get(io.WriteString(rest, data[1000+i*step:1000+(i+1)*step]))
		must.Get(io.ReadFull(download.Body, read[i*step:(i+1)*step]))
		entry.Publish("f")
	}
	must.Do(rest.Close())
	check.Equal(t, "the upload", check.Receive(t, stored), http.StatusCreated)
	fileHolds(t, filepath.Join(share, "up"), data[:1000+3*step])
	must.Get(io.ReadFull(download.Body, read[3*step:]))
	check.Equal(t, "the download is whole", string(read) == data[1:], true)

	guest := entry.NamedToken("guest")
	download = entry.StallDownload(pathOf(guest.Publish("f").URL))
	defer download.Body.Close()
	_, stored = putSlowly(guest, uploadPath(guest, "revoked"), "half")
	brokers[2].Manage(http.MethodDelete, "/v1/tokens/guest", nil, nil)
	check.Equal(t, "the upload's status", check.Receive(t, stored)/100, 4)
	_, err := io.Copy(io.Discard, download.Body)
	check.Equal(t, "the download is cut", err != nil, true)

	link := pathOf(entry.Publish("f").URL)
	node.Stop()
	entry.AwaitOnline("n", false)
	entry.Get(link).Contains(t, http.StatusServiceUnavailable, "NODE_OFFLINE")
}

func TestLanesAtAnotherBrokerCarryFilesAndMayBeLost(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3)
	entry, lender, balancer := brokers[0], brokers[2], newSteering(t, brokers, 1)
	data := string(testbed.RandomBytes(5 << 20))
	_, share := sharingNode(entry, "n", balancer.URL, data)
	balancer.target.Store(lender)
	link := pathOf(entry.Publish("f").URL)
	entry.Get(link).Equals(t, 200, data)
	check.Eventually(t, "the lanes", func() bool { return balancer.connectionsTo(lender) == wire.MaxLanes })

	before := balancer.moved[lender].Load()
	lender.Get(link).Equals(t, 200, data)
	entry.Do(http.MethodPut, uploadPath(entry.Client, "up"), data).Contains(t, http.StatusCreated)
	fileHolds(t, filepath.Join(share, "up"), data)
	check.Equal(t, "both ways used the lanes", balancer.moved[lender].Load()-before > int64(len(data))*3/2, true)

	download := entry.StallDownload(link)
	defer download.Body.Close()
	lender.Stop()
	check.Equal(t, "the rest", string(must.Get(io.ReadAll(download.Body))) == data[1:], true)
	check.Equal(t, "links", strings.Count(brokers[1].Log.String(), "node linked"), 1)
}
