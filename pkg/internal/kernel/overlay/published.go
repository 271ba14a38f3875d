package overlay

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// routesFile tells doctor, which cannot ask the API server, which routes the host should have.
const routesFile = store.RunDir + "/routes.json"

func publish(routes []Route) error {
	data, err := json.Marshal(routes)
	if err != nil {
		return err
	}
	if old, _ := os.ReadFile(routesFile); bytes.Equal(old, data) {
		return nil
	}
	if err := os.MkdirAll(store.RunDir, 0o700); err != nil {
		return err
	}
	return atomicfile.File{Data: data, Mode: 0o600}.Write(routesFile)
}

// Wanted returns the routes of the last Sync in this boot, and whether there was one.
func Wanted() (routes []Route, synced bool, err error) {
	data, err := os.ReadFile(routesFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, false, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &routes)
	}
	if err != nil {
		return nil, false, fmt.Errorf("read %s: %w", routesFile, err)
	}
	return routes, true, nil
}
