package pluginv1

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"testing"
)

// One script writes the code of both languages, and puts the source's checksum in that of Python.
func TestGeneratedCodeIsUpToDate(t *testing.T) {
	source, err := os.ReadFile("plugin.proto")
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"plugin_pb2.py", "plugin_pb2.pyi"} {
		generated, err := os.ReadFile("../python/src/nexusd/_pb/" + name)
		if err != nil {
			t.Fatal(err)
		}
		if !bytes.Contains(generated, fmt.Appendf(nil, "%x", sha256.Sum256(source))) {
			t.Errorf("plugin.proto has changed since %s was generated: run scripts/generate-proto", name)
		}
	}
}
