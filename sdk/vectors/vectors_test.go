package vectors_test

import (
	"testing"

	"github.com/nexusd/nexusd/sdk/vectors"
)

func TestReleasedSourcesStillFindTheQueryTimeout(t *testing.T) {
	if vectors.QueryPatience != vectors.QueryTimeout {
		t.Errorf("QueryPatience is %v, and QueryTimeout %v", vectors.QueryPatience, vectors.QueryTimeout)
	}
}
