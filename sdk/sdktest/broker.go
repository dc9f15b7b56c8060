package sdktest

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sort"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Node stands in for a machine. Its id is "node_" and its name.
type Node struct {
	Name    string
	Offline bool
	Tools   map[string]NodeTool
	// Runtime answers sdk.RequestNode, if it is set.
	Runtime func(method, target string, body json.RawMessage) (any, error)
}

// NodeTool stands in for a tool of a node.
type NodeTool struct {
	ReadOnly bool
	// Run gets the arguments without node_id.
	Run func(ctx context.Context, arguments json.RawMessage) sdk.Result
}

// AddNode adds a node to the fleet.
func (h *Host) AddNode(node Node) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.nodes = append(slices.Clone(h.nodes), node)
	slices.SortFunc(h.nodes, func(a, b Node) int { return strings.Compare(a.Name, b.Name) })
}

// fakeBroker is the rest of the broker as one plugin sees it.
type fakeBroker struct {
	host   *Host
	plugin string
	kv     hostcore.KV
}

func (b fakeBroker) fleet() []Node {
	b.host.mu.Lock()
	defer b.host.mu.Unlock()
	return b.host.nodes
}

func (n Node) usable(caller hostcore.Caller) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(n.Tools)), func(name string) bool {
		return caller.ReadOnly && !n.Tools[name].ReadOnly
	})
}

func (b fakeBroker) Nodes(caller hostcore.Caller) (nodes []*pb.Node) {
	for _, n := range b.fleet() {
		nodes = append(nodes, &pb.Node{Id: "node_" + n.Name, Name: n.Name, Online: !n.Offline, Tools: n.usable(caller)})
	}
	return nodes
}

func (b fakeBroker) findNode(idOrName string) (Node, error) {
	for _, n := range b.fleet() {
		switch {
		case idOrName != "node_"+n.Name && !strings.EqualFold(idOrName, n.Name):
		case n.Offline:
			return n, fault.New(fault.NodeOffline, "The node %q is offline.", n.Name)
		default:
			return n, nil
		}
	}
	return Node{}, fault.New(fault.UnknownNode, "There is no node %q.", idOrName)
}

func (b fakeBroker) CallTool(ctx context.Context, caller hostcore.Caller, tool string, args []byte) ([]byte, error) {
	if !slices.ContainsFunc(b.fleet(), func(n Node) bool { return slices.Contains(n.usable(caller), tool) }) {
		onMCP := func(t *pb.Tool) bool { return t.GetName() == tool && t.GetEndpoint() == "" }
		known := func(p *installed) hostcore.Caller {
			next := b.host.within(caller, p.Declaration)
			next.Barred = next.Barred || p.GetPerUser() && caller.User == nil
			return next
		}
		return b.host.callPlugin(ctx, known, onMCP, args, nil)
	}
	var members map[string]json.RawMessage
	var nodeID string
	if json.Unmarshal(args, &members) != nil || json.Unmarshal(members["node_id"], &nodeID) != nil {
		return nil, fault.New(fault.InvalidArgument, "%s needs a node_id, as a string.", tool)
	}
	node, err := b.findNode(nodeID)
	if err != nil {
		return nil, err
	}
	if !slices.Contains(node.usable(caller), tool) {
		return nil, fault.New(fault.NotFound, "The node %q does not have %s.", node.Name, tool)
	}
	delete(members, "node_id")
	if args, err = json.Marshal(members); err != nil {
		return nil, err
	}
	return json.Marshal(node.Tools[tool].Run(ctx, args))
}

func (b fakeBroker) RequestNode(_ context.Context, caller hostcore.Caller, request *pb.NodeRequest) ([]byte, error) {
	if caller.ReadOnly {
		return nil, fault.New(fault.Forbidden, "A token that is narrowed to reading makes no node requests.")
	}
	node, err := b.findNode(request.GetNode())
	if err != nil {
		return nil, err
	}
	if node.Runtime == nil {
		return nil, fault.New(fault.NotFound, "The node has no such route.")
	}
	answer, err := node.Runtime(request.GetMethod(), request.GetTarget(), request.GetBodyJson())
	if err != nil {
		return nil, err
	}
	return json.Marshal(answer)
}

func (b fakeBroker) Invoke(ctx context.Context, c hostcore.Caller, plugin, method string, in []byte) ([]byte, error) {
	if p := b.host.find(plugin); p != nil {
		return p.Invoke(ctx, b.host.invoking(c, p), method, in)
	}
	return nil, fault.New(fault.PluginUnavailable, "The plugin %s is not installed.", plugin)
}

func (b fakeBroker) Audit(_ hostcore.Caller, action, subject string, change func(hostcore.Tx) error) error {
	if change != nil {
		if err := b.kv.Update(change); err != nil {
			return err
		}
	}
	b.host.mu.Lock()
	defer b.host.mu.Unlock()
	b.host.audit = append(b.host.audit, b.plugin+"."+action+" "+subject)
	return nil
}

// memory is a hostcore.KV that lasts as long as its test.
type memory struct {
	mu     sync.RWMutex
	values map[string][]byte
	keys   keyList
	uses   atomic.Int64
}

// transaction writes in place, and keeps the earlier values so that a failure can restore them. nil is no value.
type transaction struct {
	values, undo map[string][]byte
	keys         *keyList
}

func (m *memory) View(read func(hostcore.Tx) error) error {
	m.uses.Add(1)
	m.mu.RLock()
	defer m.mu.RUnlock()
	return read(transaction{values: m.values, keys: &m.keys})
}

func (m *memory) Update(change func(hostcore.Tx) error) error {
	m.uses.Add(1)
	m.mu.Lock()
	defer m.mu.Unlock()
	tx := transaction{m.values, map[string][]byte{}, &m.keys}
	err := change(tx)
	if err != nil {
		maps.Copy(m.values, tx.undo)
		maps.DeleteFunc(m.values, func(_ string, value []byte) bool { return value == nil })
	}
	return err
}

func (tx transaction) Get(key string) ([]byte, error) { return slices.Clone(tx.values[key]), nil }

func (tx transaction) Set(key string, value []byte) error {
	if _, saved := tx.undo[key]; !saved {
		tx.undo[key] = tx.values[key]
	}
	if tx.values[key] == nil {
		tx.keys.added = append(tx.keys.added, key) // an Update runs alone
	}
	tx.values[key] = value
	return nil
}

func (tx transaction) Delete(key string) error {
	defer delete(tx.values, key)
	return tx.Set(key, nil)
}

func (transaction) Prefetch([]string) {}

func (tx transaction) Scan(prefix, after string, reverse bool, visit func(string) (bool, error)) error {
	keys := tx.keys.inOrder()
	from := func(key string) int { return sort.SearchStrings(keys, key) }
	keys = keys[from(prefix):from(prefix+"\xff")] // a key is UTF-8
	walk := slices.All[[]string]
	if reverse {
		walk = slices.Backward
	}
	if after != "" && reverse {
		keys = keys[:from(after)]
	} else if after != "" {
		keys = keys[from(after+"\x00"):]
	}
	for _, key := range walk(keys) {
		if tx.values[key] == nil {
			continue
		}
		if more, err := visit(key); err != nil || !more {
			return err
		}
	}
	return nil
}

// keyList has every key that was ever set. It sorts only the new ones, so that reading many pages stays quick.
type keyList struct {
	mu            sync.Mutex
	sorted, added []string
}

func (l *keyList) inOrder() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.added) == 0 {
		return l.sorted
	}
	slices.Sort(l.added)
	merged, rest := make([]string, 0, len(l.sorted)+len(l.added)), l.sorted
	for _, key := range slices.Compact(l.added) {
		if at, known := slices.BinarySearch(rest, key); !known {
			merged, rest = append(append(merged, rest[:at]...), key), rest[at:]
		}
	}
	merged = append(merged, rest...)
	l.sorted, l.added = merged, nil
	return l.sorted
}
